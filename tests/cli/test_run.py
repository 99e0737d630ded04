"""`ptwm-hf run`: the program gets the plugin, and nothing else changes for it."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

import ptwm_hf
from tests.support.files import ROOT, is_compressed, run_python
from tests.support.tensors import weights

RUN = ["-m", "ptwm_hf", "run"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def run(*command, options=(), **keywords):
    return run_python(*RUN, *options, "--", *command, **keywords)


def start(*command, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, *RUN, "--", *command], env=environment, **pipes, **options)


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
    def restore_interrupts():  # a shell starts its background jobs with them ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start("cat", preexec_fn=restore_interrupts) as process:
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


PROGRAM = """
import json, sys
import diffusers, transformers

small, plain, own, unet, out = sys.argv[1:]
load = transformers.AutoModelForCausalLM.from_pretrained
models = {"small": load(small), "plain": load(plain), "unet": diffusers.UNet2DConditionModel.from_pretrained(unet)}
models["asked"] = load(small, quantization_config={"quant_method": "ptwm"})
models["quantized"] = load(own)
for name in ("small", "plain"):
    models[name].save_pretrained(f"{out}/{name}")
largest = {name: max(model.parameters(), key=lambda weight: weight.numel()) for name, model in models.items()}
stores = {name: getattr(weight, "store", None) for name, weight in largest.items()}
print(json.dumps({name: store and [store.source.held.is_mapped, store.role.fused] for name, store in stores.items()}))
"""


def test_options_apply_to_each_model_without_a_config_of_its_own(saved, tmp_path):
    pytest.importorskip("triton")  # which some releases import for fp8, even on the CPU
    from tests.support.diffusion import build

    build("sd").unet.save_pretrained(tmp_path / "unet", compress=True)
    own = shutil.copytree(saved(compress=False), tmp_path / "fp8")
    config = json.loads((own / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (own / "config.json").write_text(json.dumps(config))
    folders = saved(), saved(compress=False), own, tmp_path / "unet", tmp_path
    found = json.loads(run(sys.executable, "-c", PROGRAM, *folders, options=["--fused"]).stdout)
    mapped = [True, True]
    assert found == {"small": mapped, "plain": [False, True], "unet": mapped, "asked": None, "quantized": None}
    assert [is_compressed(tmp_path / name / "model.safetensors") for name in ("small", "plain")] == [True, False]


@pytest.mark.download
def test_transformers_serve(tmp_path):
    pytest.importorskip("uvicorn")
    folder = str(tmp_path / "smol")
    ptwm_hf.compress_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = [Path(sys.executable).with_name("transformers"), "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": folder, "messages": [question], "max_tokens": 12, "temperature": 0}).encode()
    command = [sys.executable, *RUN, "--keep-compressed", "--", *serve]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}) as server:
        try:
            client = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
            while server.poll() is None and not client.sock:
                with contextlib.suppress(ConnectionRefusedError):
                    time.sleep(0.2)
                    client.connect()
            client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
            assert "Paris" in json.load(client.getresponse())["choices"][0]["message"]["content"]
            if sys.platform == "linux":  # some releases hold the model in a child
                family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
                assert f"{folder}/model.safetensors" in {part.path for it in family for part in it.memory_maps()}
        finally:
            server.terminate()
