"""The `ptwm-hf` command."""

import json
import os
import pty
import shutil
import subprocess
import sys
import termios

import pytest
import safetensors.torch
import torch
from huggingface_hub.utils import enable_progress_bars

import ptwm_hf
from ptwm_hf.cli import main
from tests.support.files import contents, damage, run_code
from tests.support.tensors import weights

NAMES = ["model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight", "model.norm.weight"]


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ptwm-hf", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        assert exit_.value.code == status, err
        return json.loads(out) if "--json" in arguments else out + err

    yield run
    if not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
        enable_progress_bars()


def test_help_has_examples_and_needs_no_torch(cli):
    for command in ([], ["compress"], ["decompress"], ["verify"], ["info"], ["compare"]):
        assert "Examples:" in cli(*command, "--help")
    assert cli("--version") == f"ptwm-hf {ptwm_hf.__version__}\n"
    assert run_code("import sys, ptwm_hf.cli; print({'torch', 'numpy'} & set(sys.modules))").stdout == "set()\n"


def test_there_and_back_and_no_overwriting(cli, saved, tmp_path):
    source, small = saved(compress=False), tmp_path / "small"
    assert cli("compress", source, small, "--quiet", "--threads", 1) == ""
    before = contents(small)
    assert "--force" in cli("compress", source, small, "--method", "rans", status=1) and contents(small) == before
    assert "Wrote" in cli("compress", source, small, "--method", "rans", "--force") and contents(small) != before
    cli("decompress", small, tmp_path / "back")
    cli("decompress", small / "model.safetensors", tmp_path / "one file")
    assert contents(tmp_path / "back") == contents(source)
    assert (tmp_path / "one file").read_bytes() == (source / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--method", "zip"], "method must be"),
        (["--lossy-bits", "4"], "needs --lossy"),
        (["--base-model", "./no/such/base"], "base model is missing"),
        (["--base-model", ".", "--push-to-hub", "me/x"], "only a local folder"),
        (["--revision", "v2"], "local path"),
    ],
)
def test_errors_take_one_line(cli, saved, tmp_path, options, cause):
    message = cli("compress", saved(), tmp_path / "out", *options, status=1)
    assert message.startswith("Error: ") and cause in message and message.count("\n") == 1
    assert not (tmp_path / "out").exists()
    assert "No such file" in cli("info", tmp_path / "absent", status=1)


def test_info(cli, saved, tmp_path):
    plain, packed = cli("info", saved(compress=False), "--json"), cli("info", saved(), "--json")
    assert (plain["compressed"], packed["method"], packed["lossy"]) == (False, "huffman", None)
    assert plain["parameters"] == packed["parameters"] == packed["by_dtype"]["bfloat16"]["plain_bytes"] // 2
    assert plain["estimated_ratio"] == pytest.approx(packed["by_dtype"]["bfloat16"]["ratio"], abs=0.01)
    assert list(packed["by_layer"]) == ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm"]
    cli("compress", saved(), tmp_path, "--lossy", "rowwise", "--lossy-bits", 4, "--base-model", saved(seed=1))
    assert all(text in cli("info", tmp_path) for text in ("yes: rowwise, 4 bits", str(saved(seed=1))))


def test_info_downloads_only_headers(cli, hub, saved):
    commit = hub.commit("me/model", contents(saved("moe")))
    hub.commit("me/model", {})
    assert (
        cli("info", "me/model", "--revision", commit, "--json")["ratio"] == cli("info", saved("moe"), "--json")["ratio"]
    )
    assert sum(size for _, size in hub.served) < 0.05 * len(hub.files("me/model", commit)["model.safetensors"])


def test_verify_names_each_bad_tensor(cli, saved, tmp_path):
    folder = shutil.copytree(saved(), tmp_path / "model")
    assert cli("verify", folder).startswith("OK") and "no ptwm_hf checksum" in cli("verify", saved(compress=False))
    assert "bit for bit" in cli("verify", folder, "--against", saved(compress=False, max_shard_size="60KB"))
    assert "differs" in cli("verify", folder, "--against", saved(seed=1), status=1)
    assert "lacks tensor" in cli("verify", folder, "--against", saved("moe"), status=1)
    for name in NAMES:
        damage(folder / "model.safetensors", name)
    assert sorted(problem["tensor"] for problem in cli("verify", folder, "--json", status=1)["problems"]) == NAMES


def test_compare(cli, saved, tmp_path):
    pytest.importorskip("matplotlib")
    report = cli("compare", saved(), "--json", "--plot", tmp_path / "chart.png")
    ratios = {method["name"]: method["ratio"] for method in report["methods"]}
    assert report["entropy_floor"] < ratios["ptwm rans"] <= ratios["ptwm huffman"] < min(ratios["gzip"], ratios["zstd"])
    assert "lzma" in ratios and (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in cli("compare", saved(), "--plot", tmp_path / "chart.png", status=1)


def test_names_print_as_text(cli, tmp_path):
    name, path = "[bold]\x1b[2J\u202e:smile:", tmp_path / "\x1b[31m.safetensors"
    safetensors.torch.save_file({name: weights(64, 64), "empty": torch.ones(0)}, tmp_path / "plain")
    said = cli("compress", tmp_path / "plain", path) + cli("info", path)
    damage(path, name)
    said += cli("verify", path, status=1) + cli("decompress", path, tmp_path / "out", status=1)
    assert "\x1b" not in said and "\u202e" not in said and said.count(r"[bold]\x1b[2J\u202e:smile:") == 3


@pytest.mark.parametrize(("switch", "shown"), [("0", True), ("1", False)])
def test_progress_on_a_terminal(saved, tmp_path, switch, shown):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [sys.executable, "-m", "ptwm_hf", "compress", saved(), tmp_path]
    done = subprocess.run(
        command, stderr=terminal, stdout=subprocess.PIPE, env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": switch}
    )
    os.write(terminal, b".")
    assert done.returncode == 0 and (b"B/s" in os.read(screen, 9999)) == shown and b"B/s" not in done.stdout
