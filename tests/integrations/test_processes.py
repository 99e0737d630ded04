"""Child processes of every kind, and several ranks."""

import multiprocessing

import pytest

import ptwm_hf
from tests.support.files import ROOT, contents, is_compressed, run_python, run_ranks
from tests.support.tensors import weights


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_children_read_compressed_files(method, tmp_path):
    ptwm_hf.save_file({"w": weights(1024, 512)}, tmp_path / "w.safetensors")
    assert run_python(ROOT / "tests/scripts/workers.py", method, tmp_path / "w.safetensors").returncode == 0


def test_tensor_parallelism_and_fsdp(saved, tmp_path):
    run_ranks(ROOT / "tests/scripts/ranks.py", saved(compress=False), saved(), tmp_path)
    assert is_compressed(tmp_path / "model.safetensors")


def test_ranks_write_the_same_bytes_as_one_process(saved, tmp_path):
    source = saved(compress=False, max_shard_size="60KB")
    ptwm_hf.compress_checkpoint(source, tmp_path / "one")
    output = run_ranks("-m", "ptwm_hf", "compress", source, tmp_path / "two").stdout
    assert contents(tmp_path / "two") == contents(tmp_path / "one") and output.count("Wrote") == 1
