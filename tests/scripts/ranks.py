"""Loads and saves sharded models, under torchrun. Usage: ranks.py PLAIN COMPRESSED OUT"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf.codec.blob import Blob
from tests.support.models import run
from tests.support.tensors import all_same, same


def local(model):
    return {name: getattr(tensor, "to_local", tensor.detach)() for name, tensor in model.state_dict().items()}


def main(plain, compressed, out):
    dist.init_process_group("gloo")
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
    dist.destroy_process_group()


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
