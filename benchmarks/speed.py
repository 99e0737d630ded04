"""Encode and decode speed on all tensors of SmolLM2-135M-Instruct, beside ZipNN and OpenZL.

Every result is kept until its pass ends, as loading a model keeps it. Checksums are on.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import openzl.ext as zl
import torch
from common import SMOL, at_least, race, seconds, snapshot, table
from safetensors.torch import load_file
from zipnn import ZipNN

import ptwm_hf
from ptwm_hf.codec.native import isa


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", help="also draw the one-thread results to this file")
    options = parser.parse_args()
    tensors = [tensor.clone() for tensor in load_file(snapshot(SMOL) / "model.safetensors").values()]
    rows, ratios = [], []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        results = measure(tensors, threads, options.rounds)
        if options.chart and threads == 1:
            draw(results, options.chart)
        rows += [(threads, name, f"{r[0]:.4f}", f"{r[1]:.2f}", f"{r[2]:.2f}") for name, r in results.items()]
        huffman, rans, zipnn, other = results.values()
        for label, ratio, target in [
            ("huffman decode / faster peer", huffman[2] / max(zipnn[2], other[2]), 3),
            ("huffman encode / faster peer", huffman[1] / max(zipnn[1], other[1]), 2),
            ("rans decode / ZipNN", rans[2] / zipnn[2], 1),
            ("rans encode / ZipNN", rans[1] / zipnn[1], 0.5),
        ]:
            ratios.append((threads, label, f"{ratio:.2f}", at_least(ratio, target)))
    table(f"Speed ({isa.default()} kernels)", ("Threads", "Codec", "Size", "Encode GB/s", "Decode GB/s"), rows)
    table("Speed ratios", ("Threads", "Measure", "Ratio", "Target"), ratios)


if __name__ == "__main__":
    main()
