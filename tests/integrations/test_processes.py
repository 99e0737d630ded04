"""Child processes of every kind, and several ranks."""

import multiprocessing

import pytest

import ptwm_hf
from tests.support.commands import command
from tests.support.files import ROOT, contents, is_compressed, run_python, run_ranks
from tests.support.tensors import weights


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_children_read_compressed_files(method, tmp_path):
    ptwm_hf.save_file({"w": weights(1024, 512)}, tmp_path / "w.safetensors")
    assert run_python(ROOT / "tests/scripts/workers.py", method, tmp_path / "w.safetensors").returncode == 0


def test_tensor_parallelism_fsdp_and_training_on_two_ranks(saved, tmp_path):
    run_python(ROOT / "tests/scripts/ranks.py", saved(compress=False), saved(), tmp_path, env={"OMP_NUM_THREADS": "1"})
    assert is_compressed(tmp_path / "model.safetensors")
    run, plain = tmp_path / "training/run", tmp_path / "training/plain"
    (anchor,) = run.glob("_ptwm-anchors/*")
    assert command("info", run / "checkpoint-4", "--json")["base_model"] == str(anchor)
    sizes = [sum(path.stat().st_size for path in folder.rglob("optimizer.pt")) for folder in (run, plain)]
    assert sizes[0] < 0.8 * sizes[1]


def test_ranks_write_the_same_bytes_as_one_process(saved, tmp_path):
    source = saved(compress=False, max_shard_size="60KB")
    ptwm_hf.compress_checkpoint(source, tmp_path / "one")
    output = run_ranks("-m", "ptwm_hf", "compress", source, tmp_path / "two").stdout
    assert contents(tmp_path / "two") == contents(tmp_path / "one") and output.count("Wrote") == 1
