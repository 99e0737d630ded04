"""The examples in the README and the manual run as they are written."""

import re
import shlex

import pytest

from tests.support.files import ROOT, run_python

PAGES = ("usage", "saving", "memory", "diffusers", "gpu", "disk", "training")


@pytest.mark.download
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), names)
        for command in re.findall(r"^ptwm-hf (.*)", code, re.MULTILINE):
            run_python("-m", "ptwm_hf", *shlex.split(command, comments=True))
    assert {"model", "kept"} & set(names)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_every_public_name_has_a_row():
    import ptwm_hf

    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    documented = {name for row in rows for name in re.findall(r"`(\w+)[`(]", row)}
    assert {*ptwm_hf.__all__, *ptwm_hf.utils.__all__} - documented == {"utils"}
