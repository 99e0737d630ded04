"""The figures of the GPU path that need no GPU, as one line of JSON. `gpu.py --static` runs it in a process of its own.

The meta device stands for a GPU with Triton.
"""

import json
import sys
from functools import partial
from pathlib import Path

import idle_gpu

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs from a bare checkout
idle_gpu.install()

import torch  # noqa: E402
from common import SMOL, snapshot  # noqa: E402
from gpu_counts import MachineCode, host_reads, python_calls, recorded_launches  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM, MixtralConfig  # noqa: E402

from ptwm_hf import nn, quantize_tensor  # noqa: E402
from ptwm_hf.codec.blob import parse_bytes  # noqa: E402
from ptwm_hf.codec.native.engine import Engine  # noqa: E402
from ptwm_hf.layouts import choice  # noqa: E402
from ptwm_hf.layouts.base import EXACT, Layout, Matrix, Role  # noqa: E402
from ptwm_hf.layouts.level_rows.format import BLOCK, Block  # noqa: E402
from ptwm_hf.layouts.plain import PlainLayout  # noqa: E402
from ptwm_hf.layouts.source import Source  # noqa: E402
from ptwm_hf.layouts.tiered.layout import TieredLayout  # noqa: E402

META, FUSED, SIZE = torch.device("meta"), Role(fused=True), 4096
TINY = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def normal(rows: int, columns: int) -> torch.Tensor:
    return (torch.randn(rows, columns) * 0.02).bfloat16()


def rounded(matrix: torch.Tensor) -> Layout:
    return TieredLayout(parse_bytes(quantize_tensor(matrix, 4.0).numpy(), Engine.default()))


def decode_instructions(layout: Layout) -> float:
    with recorded_launches() as launches:
        layout.to(META).decode(0, layout.numel)
    code = MachineCode(*launches)
    return code.threads * code.executed({}) / layout.numel


def vector_launch(layout: Layout) -> tuple[MachineCode, int, int]:
    """The product with one vector, the rows of each of its programs, and its words of pairs in a turn."""
    with recorded_launches() as launches:
        x = torch.empty(1, SIZE, dtype=torch.bfloat16, device=META)
        layout.to(META).bind_linear(Matrix(0, SIZE, SIZE, transposed=True), (1,))(x, None)
    return MachineCode(*launches), launches[0].argument("ROWS"), launches[0].argument("STEP")


def list_turns(starts: torch.Tensor, rows: int, at_once: int) -> float:
    """The mean turns that a program takes through its rows' exceptions or outliers."""
    return float((starts.diff().view(-1, rows).amax(1) / at_once).ceil().mean())


def product_instructions(layout: Layout) -> float:
    code, rows, step = vector_launch(layout)
    trips = {code.loop(3 * rows): SIZE / (8 * step), code.loop(0): list_turns(layout.sections.starts, rows, 8)}
    return code.threads * code.executed(trips) / layout.numel


def levels_product_instructions(layout: Layout) -> float:
    code, rows, step = vector_launch(layout)
    widths, listed = (
        Block(*layout.sections.blocks.unbind(1)).width,
        {code.loop(0): list_turns(layout.sections.starts, rows, 32)},
    )
    each = {
        width: code.executed({code.loop(width * rows): SIZE / (32 * step)} | listed) for width in set(widths.tolist())
    }
    return 32 * BLOCK // rows * sum(map(each.get, widths.tolist())) / layout.numel


def on_meta(values: Layout, role: Role) -> torch.Tensor:
    return nn.adopt(Source(values).to(META, role), role)


def most_python_calls() -> int:
    """Of exact, fused and calibrated layers, on a device and on the CPU, under `no_grad` and `inference_mode`."""
    matrix, counts = normal(256, 1024), []
    for values in (TieredLayout.encode(matrix), rounded(matrix)):
        for role in (EXACT, FUSED):
            for weight in (on_meta(values, role), nn.adopt(Source(choice.for_cpu(values)), role)):
                layer = torch.nn.Linear(1024, 256, device=weight.device, dtype=weight.dtype)
                layer.weight, x = torch.nn.Parameter(weight), matrix[:1].to(weight.device, copy=True)
                for mode in (torch.no_grad, torch.inference_mode):
                    with mode():
                        layer(x)
                        counts.append(python_calls(layer, x, "_launch" if x.is_cpu else "launch"))
    return max(counts)


def smol_size(role: Role) -> float:
    weights = load_file(snapshot(SMOL) / "model.safetensors").values()
    held = (choice.for_device(PlainLayout.of(w), role, META).nbytes if nn.is_matrix(w) else w.nbytes for w in weights)
    return sum(held) / sum(w.nbytes for w in weights)


def token_host_reads() -> int:
    """Summed over exact and fused, and over both of transformers' ways to run experts without a loop."""
    config, total = MixtralConfig(**TINY, num_attention_heads=4, num_key_value_heads=2), 0
    plain, token = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), torch.ones(1, 1, device=META).long()
    for role, experts in [(role, experts) for role in (EXACT, FUSED) for experts in ("grouped_mm", "batched_mm")]:
        with META:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.set_experts_implementation(experts)
        matrices = {name: on_meta(PlainLayout.of(w), role) for name, w in plain.state_dict().items() if nn.is_matrix(w)}
        model.load_state_dict(matrices, strict=False, assign=True)
        assert all(nn.is_kept(model.get_parameter(name)) for name in matrices)
        with recorded_launches() as launches:
            total += host_reads(partial(model, token))
        assert launches
    return total


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    matrix = normal(SIZE, SIZE)
    figures = {
        "decode_instructions": decode_instructions(choice.for_device(PlainLayout.of(matrix), EXACT, META)),
        "product_instructions": product_instructions(choice.for_device(PlainLayout.of(matrix), FUSED, META)),
        "levels_product_instructions": levels_product_instructions(choice.for_device(rounded(matrix), FUSED, META)),
        "python_calls": most_python_calls(),
        "device_size": smol_size(EXACT),
        "fused_size": smol_size(FUSED),
        "host_reads": token_host_reads(),
    }
    print(json.dumps({key: round(value, 4) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
