"""Loads, saves and trains on two ranks. Usage: ranks.py PLAIN COMPRESSED OUT

The ranks are forked after the imports, which take longer than all the work.
"""

import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf.codec.blob import Blob
from tests.support.models import build, run, same_weights
from tests.support.tensors import all_same, same
from tests.support.training import train


def local(model):
    return {name: getattr(tensor, "to_local", tensor.detach)() for name, tensor in model.state_dict().items()}


@torch.no_grad()
def load_and_save(plain, compressed, out):
    decoded, read = {}, Blob.read

    def counting_read(blob, start, stop, *rest):
        decoded.setdefault(blob.shape, []).append((stop - start) / blob.size)
        read(blob, start, stop, *rest)

    Blob.read = counting_read
    expected, model = (Auto.from_pretrained(folder, tp_plan="auto") for folder in (plain, compressed))
    assert all_same(local(model), local(expected)) and same(run(model), run(expected))
    assert set(decoded[128, 64]) == {0.5}, "a rank decodes only its own rows"
    model.save_pretrained(out)
    expected.save_pretrained(f"{out}/plain", compress=False)
    assert all_same(ptwm_hf.load_file(f"{out}/model.safetensors"), ptwm_hf.load_file(f"{out}/plain/model.safetensors"))

    mesh = init_device_mesh("cpu", (2,))
    expected, model = (fully_shard(Auto.from_pretrained(folder), mesh=mesh) for folder in (plain, compressed))
    assert all_same(local(model), local(expected)) and same(run(model), run(expected))

    if hasattr(model, "fsdp_size"):
        from transformers.distributed import DistributedConfig

        expected, model = (
            Auto.from_pretrained(f, distributed_config=DistributedConfig(fsdp_size=2)) for f in (plain, compressed)
        )
        assert all_same(local(model), local(expected)) and same(run(model), run(expected))
    Blob.read = read


def train_and_resume(root):
    """A run that resumes from compressed checkpoints ends with the bits of one without the callback."""
    # transformers 5.0 loads any optimizer of a run on several CPUs to "cpu:0", which torch does not know.
    torch.serialization.register_package(0, lambda _: None, lambda storage, tag: storage if tag == "cpu:0" else None)
    options = {"ddp_backend": "gloo", "save_total_limit": 3}
    plain = train(build(), root / "plain", **options)
    train(build(), root / "run", ptwm_hf.PtwmCallback(differences=True), **options)
    dist.barrier()
    resumed = train(build(seed=1), root / "run", ptwm_hf.PtwmCallback(differences=True), resume=2, **options)
    assert resumed.args.world_size == 2 and same_weights(resumed.model, plain.model)
    dist.barrier()


def main(rank, plain, compressed, out):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    load_and_save(plain, compressed, out)
    train_and_resume(Path(out, "training"))
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback)
    torch.multiprocessing.start_processes(main, tuple(sys.argv[1:]), nprocs=2, start_method="fork")
