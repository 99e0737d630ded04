"""Time and memory to load a compressed checkpoint, to start a process, and to convert. Needs Linux."""

import gc
import json
import os
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from common import SMOL, in_child, memory, race, reset_peak, seconds, snapshot, table

MB = 1e6


def load(folder: str, cache: str) -> float:
    """Seconds for `from_pretrained` and one forward pass, once the imports are done."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    import ptwm_hf

    first_use()
    gc.collect()
    ptwm_hf.PtwmConfig()
    if cache == "cold":
        descriptor = os.open(Path(folder, "model.safetensors"), os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    with torch.no_grad():
        return seconds(lambda: AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[1, 2, 3, 4]])))


def first_touch(size: str) -> float:
    """Seconds to fill `size` bytes of new memory: the least that any decoder adds to a first load."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    from ptwm_hf.codec.tensors import allocate

    return seconds(lambda: allocate((int(size),), torch.uint8).zero_())


def load_memory(folder: str) -> int:
    """The peak of anonymous memory while loading."""
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    import ptwm_hf  # noqa: F401

    first_use()
    peak = before = memory("RssAnon")
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, memory("RssAnon"))

    threading.Thread(target=watch).start()
    model = AutoModelForCausalLM.from_pretrained(folder)
    done.set()
    peak = max(peak, memory("RssAnon"))
    del model
    return peak - before


def first_use() -> float:
    """Seconds that ptwm_hf adds to a process that has torch: its imports, and a first encode and decode."""
    import torch

    tensor, start = torch.randn(100_000).bfloat16(), time.perf_counter()
    import ptwm_hf

    assert ptwm_hf.load_file and torch.equal(ptwm_hf.decode(ptwm_hf.encode(tensor)), tensor)
    return time.perf_counter() - start


def worker_start(plugin: str) -> float:
    import multiprocessing

    if plugin == "with":
        import ptwm_hf  # noqa: F401
    process = multiprocessing.get_context("spawn").Process(target=int)
    return seconds(lambda: (process.start(), process.join()))


def convert(action: str, source: str, destination: str) -> int:
    """The peak of resident memory over the imports."""
    import ptwm_hf

    work, before = getattr(ptwm_hf, f"{action}_checkpoint"), reset_peak()
    work(source, destination)
    return memory("VmHWM") - before


def write_random_file(path: Path, tensors: int) -> None:
    """`tensors` copies of a 100 MB matrix."""
    import torch

    data = (torch.randn(10_000, 5_000) * 0.02).bfloat16().view(torch.uint8).numpy()
    spans = ([i * data.nbytes, (i + 1) * data.nbytes] for i in range(tensors))
    header = {f"w{i}": {"dtype": "BF16", "shape": [10_000, 5_000], "data_offsets": s} for i, s in enumerate(spans)}
    with open(path, "wb") as file:
        file.write(len(raw := json.dumps(header).encode()).to_bytes(8, "little") + raw)
        for _ in range(tensors):
            file.write(data)


def main(out: Path) -> None:
    import ptwm_hf

    child = partial(in_child, __file__)
    ptwm_hf.compress_checkpoint(snapshot(SMOL), out / "compressed")
    ptwm_hf.decompress_checkpoint(out / "compressed", out / "plain")
    rows = []
    for label, run, cache, rounds in [
        ("Warm page cache, repeated in one process", load, "warm", 11),
        ("Warm page cache, first in a new process", partial(child, "load"), "warm", 3),
        ("Cold page cache, first in a new process", partial(child, "load"), "cold", 3),
    ]:
        plain, packed = race({k: partial(run, out / k, cache) for k in ("plain", "compressed")}, rounds).values()
        rows.append((label, f"{plain:.3f}", f"{packed:.3f}", f"{packed / plain:.2f}"))
    size = (out / "plain" / "model.safetensors").stat().st_size
    touch = race({"touch": partial(child, "first_touch", size)}, 3)["touch"]
    rows.append((f"For scale: zeroing {size / MB:.0f} MB in a new process", "", f"{touch:.3f}", ""))
    table("Loading and one forward pass", ("Load", "Plain, s", "Compressed, s", "Ratio"), rows)

    compiling = child("first_use", env=os.environ | {"PTWM_HF_CACHE": str(out / "empty-cache")})
    cached = race({"cached": partial(child, "first_use")}, 3)["cached"]
    alone, patched = race({how: partial(child, "worker_start", how) for how in ("without", "with")}, 7).values()
    added = {
        "A new process": cached,
        "The first process, which compiles": compiling,
        "A spawned child that reads no weights": patched - alone,
    }
    table("Start-up", ("Added to", "Seconds"), [(label, f"{value:.2f}") for label, value in added.items()])

    peaks = {"Loading SmolLM2, anonymous memory": child("load_memory", out / "compressed")}
    for tensors in (5, 50):
        write_random_file(out / "big", tensors)
        peaks[f"compress, {tensors / 10:g} GB"] = child("convert", "compress", out / "big", out / "small")
        peaks[f"decompress, {tensors / 10:g} GB"] = child("convert", "decompress", out / "small", out / "big")
    table(
        "Peak memory over the imports", ("Task", "MB"), [(label, f"{used / MB:.0f}") for label, used in peaks.items()]
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
