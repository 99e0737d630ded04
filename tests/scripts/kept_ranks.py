"""Two spawned ranks get a kept and a mapped model from their parent, and run collectives on kept weights."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ptwm_hf
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.tensor.subclass import compress
from tests.support.tensors import same, weights


def work(rank, folder, plain, kept, mapped, stack):
    x = weights(2, 96)
    assert same(kept(x), plain(x)) and same(mapped(x), plain(x)) and same(stack[1], plain[1].weight)
    assert kept[0].weight is kept[2].weight and not (folder / "model.safetensors").exists()
    assert all(part.is_mapped for w in (mapped[0].weight, stack) for part in parts_of(w.store.source))
    with pytest.raises(ptwm_hf.PtwmError, match="decompress_model"):
        kept[0].weight.data.zero_()

    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
    both = [weights(64, 96, seed=seed) for seed in range(2)]
    calls = [
        (lambda w: dist.broadcast(w, 0), both[0]),
        (dist.all_reduce, both[0] + both[1]),
        (lambda w: dist.all_reduce(w, async_op=True).wait(), both[0] + both[1]),
        (lambda w: (dist.irecv(w, 0) if rank else dist.isend(w, 1)).wait(), both[0]),
        (lambda w: dist.all_gather(list(w.chunk(2)), both[rank][:32]), torch.cat([half[:32] for half in both])),
    ]
    for call, expected in calls:
        call(weight := compress(both[rank]))
        assert same(weight, expected)
    layer = torch.nn.Linear(96, 64).bfloat16()
    layer.weight.data = both[rank]
    assert same(torch.nn.parallel.DistributedDataParallel(ptwm_hf.compress_model(layer)).module.weight, both[0])
    dist.destroy_process_group()
    print("rank done", flush=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    folder = Path(sys.argv[1])
    plain = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(3))).bfloat16()
    plain[2].weight = plain[0].weight
    ptwm_hf.save_file(plain.state_dict(), folder / "model.safetensors")
    mapped, tensors = (
        copy.deepcopy(plain),
        ptwm_hf.load_file(folder / "model.safetensors", keep_compressed=True, mmap=True),
    )
    mapped.load_state_dict(tensors, assign=True)
    (folder / "model.safetensors").unlink()
    for name in ("0.weight", "1.weight"):
        tensors[name].store.is_checkpoint_part = True
    stack = torch.stack([tensors["0.weight"], tensors["1.weight"]])
    torch.multiprocessing.spawn(work, (folder, plain, ptwm_hf.compress_model(copy.deepcopy(plain)), mapped, stack), 2)
