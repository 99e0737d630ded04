"""The examples in the README and on the usage page run as they are written."""

import re
import shlex

import pytest

from tests.support.files import ROOT, run_python


@pytest.mark.download
@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), names)
        for command in re.findall(r"^ptwm-hf (.*)", code, re.MULTILINE):
            run_python("-m", "ptwm_hf", *shlex.split(command, comments=True))
    assert "model" in names and list(tmp_path.glob("*/model.safetensors"))


def test_every_public_name_has_a_row():
    import ptwm_hf

    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    documented = {name for row in rows for name in re.findall(r"`(\w+)[`(]", row)}
    assert {*ptwm_hf.__all__, *ptwm_hf.utils.__all__} - documented == {"utils"}
