"""The manual's examples run as they are written, and the names, links and paths that it gives exist."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
import typer

import ptwm_hf
from ptwm_hf.cli.app import app
from tests.support.calibration import byte_tokenizer
from tests.support.commands import command
from tests.support.files import ROOT, contents

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIFFUSION_PIPELINE = "google/ddpm-cifar10-32"
CACHE = "~/.cache/huggingface/hub"
TESTED_ELSEWHERE = ("pip", "make", "vllm")  # CI runs the first two, and `make compat-vllm` has a real engine
API = (ROOT / "docs/api.md").read_text()


def examples_of(page):
    """The page's runnable blocks, as (language, code)."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def tiny_repos(tmp_path_factory):
    """The files of tiny models that stand in for those that the examples name."""
    torch.manual_seed(0)
    language, diffusion = tmp_path_factory.mktemp("language"), tmp_path_factory.mktemp("diffusion")
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(language)
    byte_tokenizer().save_pretrained(language)
    unet = diffusers.UNet2DModel(
        sample_size=8, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[32]
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(diffusion)
    return {LANGUAGE_MODEL: contents(language), DIFFUSION_PIPELINE: contents(diffusion)}


def run_line(line):
    """Run one line of a shell example. Our own commands run in this process, which is much quicker."""
    line = line.replace(CACHE, shlex.quote(huggingface_hub.constants.HF_HUB_CACHE))
    assert "~" not in line, "an example must not reach the real home folder"
    words = shlex.split(line, comments=True)
    if not words or words[0] in TESTED_ELSEWHERE:
        return
    if words[0] == "ptwm-hf" and words[1] != "run":
        command(*words[1:])
        return
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(line, shell=True, check=True, env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}, timeout=600)


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.stem)
def test_examples_run(page, tiny_repos, hub, tmp_path, monkeypatch):
    for repo, files in tiny_repos.items():
        hub.commit(repo, files)
    huggingface_hub.snapshot_download(LANGUAGE_MODEL)  # so that the cache is not empty
    monkeypatch.chdir(tmp_path)
    variables = {}
    for language, code in examples_of(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), variables)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{file}#{anchor}"


def test_the_architecture_names_real_paths():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.md))`", (ROOT / "docs/architecture.md").read_text())
    folders = {path: ROOT if path.startswith(("tests/", "docs/")) else ROOT / "ptwm_hf" for path in paths}
    assert len(folders) > 40 and not [path for path, folder in folders.items() if not (folder / path).exists()]


def test_every_public_name_is_listed():
    listed = set(re.findall(r"`(\w+)[`(]", API))
    assert {*ptwm_hf.__all__, *ptwm_hf.utils.__all__} - listed == {"utils"}


def test_listed_signatures_are_the_real_ones():
    listed = dict(re.findall(r"`(\w+)(\(.*?\))`", API))
    assert "load_file" in listed
    for name, text in listed.items():
        parameters = inspect.signature(getattr(ptwm_hf, name)).parameters.values()
        public = [p.replace(annotation=p.empty) for p in parameters if p.name != "quant_method"]
        assert text.replace('"', "'") == str(inspect.Signature(public)), name


def test_listed_options_are_the_real_ones():
    for name, real in typer.main.get_command(app).commands.items():
        options = {word for parameter in real.params for word in parameter.opts if word.startswith("--")}
        row = re.search(rf"^\| `{name} .*?\|(.*?)\|", API, re.MULTILINE)[1]
        assert set(re.findall(r"--[\w-]+", row)) == options - {"--revision", "--threads", "--quiet"}, name
