"""`ptwm-hf run`: the program gets the plugin, and nothing else changes for it."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest

import ptwm_hf
from tests.support.files import ROOT, run_python
from tests.support.tensors import weights

RUN = ["-m", "ptwm_hf", "run"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def run(*command, options=(), **keywords):
    return run_python(*RUN, *options, "--", *command, **keywords)


def start(*command):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, *RUN, "--", *command], env=environment, **pipes)


def test_arguments_streams_and_exit_code():
    arguments = ["--", "--fused", "-h", "a b", "$HOME", "*", "", "; echo é"]
    code = """if 1:
        import json, sys
        sys.stdout.buffer.write(sys.stdin.buffer.read())
        sys.stderr.write(json.dumps([sys.argv[1:], "ptwm_hf" in sys.modules, "torch" in sys.modules]))
        sys.exit(42)"""
    process = start(sys.executable, "-c", code, *arguments)
    output, errors = process.communicate(b"\x00\xff\r\n", timeout=60)
    assert (process.returncode, output, json.loads(errors)) == (42, b"\x00\xff\r\n", [arguments, True, False])


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGPIPE"])
def test_signals(name):
    with start("cat") as process:
        process.stdin.write(b"ready\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(getattr(signal, name))
        assert process.wait(60) == -getattr(signal, name)


@posix
def test_a_command_that_cannot_run(tmp_path):
    (tmp_path / "text").write_text("echo a shell ran this")
    (tmp_path / "text").chmod(0o755)
    for name, status in (("absent", 127), ("text", 126)):
        done = run(tmp_path / name, check=False)
        assert (done.returncode, done.stdout) == (status, "") and f"cannot run {tmp_path / name}" in done.stderr


@pytest.mark.parametrize("ending", ["", "raise RuntimeError('broken')"])
def test_the_users_own_sitecustomize(tmp_path, ending):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\n{ending}")
    code = "import sys; print(sys.runs, 'ptwm_hf' in sys.modules, [p for p in sys.path if p.endswith('startup')])"
    twice = [sys.executable, *RUN, "--", sys.executable, "-c", code]
    assert run(*twice, env={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}).stdout.strip() == "1 True []"


@posix
def test_an_interpreter_without_the_package(tmp_path):
    venv.create(tmp_path, symlinks=True)
    code = "import sys; print('ptwm_hf' in sys.modules)"
    done = run(tmp_path / "bin/python", "-P", "-c", code, env={"PYTHONPATH": ""}, cwd=ROOT)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_children_have_the_plugin(tmp_path):
    ptwm_hf.save_file({"w": weights(64, 64)}, tmp_path / "w")
    child = "import sys, safetensors; print(safetensors.safe_open(sys.argv[1], 'pt').get_slice('w').get_dtype())"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}, sys.argv[1]])"
    assert run(sys.executable, "-c", parent, tmp_path / "w").stdout.strip() == "BF16"
