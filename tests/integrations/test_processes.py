"""Child processes of every kind, and several ranks."""

import multiprocessing
import socket

import pytest

import ptwm_hf
from tests.support.files import ROOT, contents, is_compressed, run_python
from tests.support.tensors import weights


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return run_python(*launcher, *arguments, env={"GLOO_SOCKET_IFNAME": loopback})


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_children_read_compressed_files(method, tmp_path):
    ptwm_hf.save_file({"w": weights(1024, 512)}, tmp_path / "w.safetensors")
    assert run_python(ROOT / "tests/scripts/workers.py", method, tmp_path / "w.safetensors").returncode == 0


def test_tensor_parallelism_and_fsdp(saved, tmp_path):
    torchrun(ROOT / "tests/scripts/ranks.py", saved(compress=False), saved(), tmp_path)
    assert is_compressed(tmp_path / "model.safetensors")


def test_ranks_write_the_same_bytes_as_one_process(saved, tmp_path):
    source = saved(compress=False, max_shard_size="60KB")
    ptwm_hf.compress_checkpoint(source, tmp_path / "one")
    output = torchrun("-m", "ptwm_hf", "compress", source, tmp_path / "two").stdout
    assert contents(tmp_path / "two") == contents(tmp_path / "one") and output.count("Wrote") == 1
