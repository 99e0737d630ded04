"""Encode and decode speed on all tensors of SmolLM2-135M-Instruct, beside ZipNN and OpenZL.

Every result is kept until its pass ends, as loading a model keeps it. Checksums are on.
On a CPU with AVX-512, our kernels are also measured held to AVX2.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import openzl.ext as zl
import torch
from common import SMOL, held_to, in_child, instruction_sets, race, seconds, snapshot, table
from safetensors.torch import load_file
from zipnn import ZipNN

import ptwm_hf


class Codec(NamedTuple):
    encode: Callable[[torch.Tensor], Any]
    decode: Callable[[Any], Any]


def openzl() -> Codec:
    compressor = zl.Compressor()
    graph = zl.nodes.BFloat16Deconstruct()(compressor, sign_frac=zl.graphs.Store(), exponent=zl.graphs.Huffman())
    compressor.select_starting_graph(graph)
    reader = zl.DCtx()

    def encode(tensor: torch.Tensor) -> bytes:
        writer = zl.CCtx()
        writer.ref_compressor(compressor)
        writer.set_parameter(zl.CParam.FormatVersion, zl.MAX_FORMAT_VERSION)
        return writer.compress([zl.Input(zl.Type.Numeric, tensor.view(torch.uint16).reshape(-1).numpy())])

    return Codec(encode, lambda blob: reader.decompress(blob)[0].content.as_nparray())


def codecs(threads: int) -> dict[str, Codec]:
    zipnn = ZipNN(input_format="torch", threads=threads)
    ours = {
        method: Codec(partial(ptwm_hf.encode, method=method, threads=threads), partial(ptwm_hf.decode, threads=threads))
        for method in ("huffman", "rans")
    }
    return ours | {"ZipNN": Codec(zipnn.compress, zipnn.decompress), "OpenZL (1 thread)": openzl()}


def measure(tensors: list[torch.Tensor], threads: int, rounds: int) -> dict[str, tuple[float, float, float]]:
    """For each codec: size ratio, and encode and decode speeds in GB/s."""
    size, entrants = sum(tensor.nbytes for tensor in tensors), codecs(threads)
    blobs = {name: [codec.encode(tensor.clone()) for tensor in tensors] for name, codec in entrants.items()}
    for name, codec in entrants.items():
        for blob, tensor in zip(blobs[name], tensors, strict=True):
            restored = torch.asarray(codec.decode(blob), copy=True).view(torch.int16).flatten()
            assert torch.equal(restored, tensor.view(torch.int16).flatten()), name

    def encoding(codec: Codec) -> float:
        copies = [tensor.clone() for tensor in tensors]  # ZipNN overwrites its input
        return seconds(lambda: [codec.encode(tensor) for tensor in copies])

    def decoding(name: str) -> float:
        return seconds(lambda: [entrants[name].decode(blob) for blob in blobs[name]])

    encode = race({name: partial(encoding, codec) for name, codec in entrants.items()}, rounds)
    decode = race({name: partial(decoding, name) for name in entrants}, rounds)
    return {n: (sum(map(len, blobs[n])) / size, size / encode[n] / 1e9, size / decode[n] / 1e9) for n in entrants}


def draw(results: dict[str, tuple[float, float, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.2), layout="constrained")
    names = [f"ptwm {name}" if name.islower() else name.split()[0] for name in results][::-1]
    colours = ["#e8590c" if name.startswith("ptwm") else "#868e96" for name in names]
    columns = [(0, "Size / plain size", "{:.3f}"), (2, "Decode, GB/s", "{:.1f}"), (1, "Encode, GB/s", "{:.1f}")]
    for panel, (column, title, style) in zip(figure.subplots(1, 3, sharey=True), columns, strict=True):
        bars = panel.barh(names, [row[column] for row in results.values()][::-1], color=colours)
        panel.bar_label(bars, fmt=style, padding=3)
        panel.set(title=title, xticks=[], xmargin=0.25)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("SmolLM2-135M-Instruct, one thread", fontsize=10)
    figure.savefig(path, dpi=110)


def scaling(tensors: list[torch.Tensor], rounds: int) -> dict[str, float]:
    """How much faster two threads are than one: at decoding, and at work that only memory or only the cores limit."""
    blobs, layer = [ptwm_hf.encode(tensor) for tensor in tensors], torch.nn.Linear(2048, 2048, bias=False).bfloat16()
    ptwm_hf.compress_model(layer.requires_grad_(False), ptwm_hf.PtwmConfig(keep_compressed=True, fused=True))
    x = torch.ones(1, 2048, dtype=torch.bfloat16)
    work = {
        "Decoding all tensors": lambda: [ptwm_hf.decode(blob) for blob in blobs],
        "Copying all tensors, plain": lambda: [tensor.clone() for tensor in tensors],
        "A fused product whose blob is in the cache": lambda: [layer(x) for _ in range(50)],
    }

    def on(threads: int, name: str) -> float:
        torch.set_num_threads(threads)
        return seconds(work[name])

    took = race({f"{name} {threads}": partial(on, threads, name) for name in work for threads in (1, 2)}, rounds)
    return {name: took[f"{name} 1"] / took[f"{name} 2"] for name in work}


def all_results(rounds: int) -> tuple[dict[int, dict[str, tuple[float, float, float]]], dict[str, float]]:
    tensors, results = [tensor.clone() for tensor in load_file(snapshot(SMOL) / "model.safetensors").values()], {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        results[threads] = measure(tensors, threads, rounds)
    return results, scaling(tensors, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", help="also draw the one-thread results to this file")
    options, rows, ratios, gains = parser.parse_args(), [], [], []
    for isa in instruction_sets():
        speeds, scaled = in_child(__file__, options.rounds, env=held_to(isa))
        gains += [(isa, name, f"{gain:.2f}") for name, gain in scaled.items()]
        for threads, results in speeds.items():
            if options.chart and not rows:
                draw(results, options.chart)
            rows += [(isa, threads, name, f"{r[0]:.4f}", f"{r[1]:.2f}", f"{r[2]:.2f}") for name, r in results.items()]
            huffman, rans, zipnn, other = results.values()
            over_peers = [huffman[i] / max(zipnn[i], other[i]) for i in (2, 1)] + [rans[i] / zipnn[i] for i in (2, 1)]
            ratios.append((isa, threads, *(f"{ratio:.2f}" for ratio in over_peers)))
    table("Speed", ("Instructions", "Threads", "Codec", "Size", "Encode GB/s", "Decode GB/s"), rows)
    measures = (
        "huffman decode / faster peer",
        "huffman encode / faster peer",
        "rans decode / ZipNN",
        "rans encode / ZipNN",
    )
    table("Speed ratios", ("Instructions", "Threads", *measures), ratios)
    table("Two threads over one", ("Instructions", "Work", "Speed-up"), gains)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(all_results(int(sys.argv[2]))))
    else:
        main()
