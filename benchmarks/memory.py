"""The process's memory, and the time to a first output, with kept and mapped weights. Needs Linux.

memory.py [FOLDER [SECTION...]] keeps its checkpoints in FOLDER, which must not be in memory itself.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import in_child, memory, race, random_llama, reset_peak, seconds, table

MB = 1e6
LORA_TOKENS = 256
OPTIONS = {"plain": None, "kept": {"keep_compressed": True}, "mapped": {"keep_compressed": True, "mmap": True}}


def make(out: Path) -> None:
    """A Llama with the shape of Llama 3.2 1B, and a Mixtral of 32 experts, both with random weights."""
    from transformers import LlamaConfig, MixtralConfig

    import ptwm_hf

    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    configs = {
        "llama": LlamaConfig(
            vocab_size=128256,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            tie_word_embeddings=True,
            **heads,
        ),
        "moe": MixtralConfig(
            vocab_size=8192,
            hidden_size=1024,
            intermediate_size=1024,
            num_hidden_layers=12,
            num_local_experts=32,
            **heads,
        ),
    }
    for name, config in configs.items():
        if not (out / f"{name}-huffman").exists():
            random_llama(config, "cpu").save_pretrained(out / f"{name}-plain")
            if name == "llama":
                ptwm_hf.compress_checkpoint(out / "llama-plain", out / "llama-rans", ptwm_hf.PtwmConfig("rans"))
            ptwm_hf.compress_checkpoint(out / f"{name}-plain", out / f"{name}-huffman")
    os.sync()


def loader(folder: str, how: str):
    """Does the imports, and returns the load. Kernels and the kept tensor's own modules are part of the load."""
    import peft  # noqa: F401
    import torch
    from transformers import AutoModelForCausalLM, LlamaForCausalLM, MixtralForCausalLM  # noqa: F401

    import ptwm_hf

    torch.set_grad_enabled(False)
    config = OPTIONS[how] and ptwm_hf.PtwmConfig(**OPTIONS[how])
    gc.collect()
    return partial(AutoModelForCausalLM.from_pretrained, folder, quantization_config=config)


def generate(model, count: int = 8) -> list[int]:
    import torch

    return model.generate(torch.tensor([[1, 2, 3, 4]]), max_new_tokens=count, do_sample=False, pad_token_id=0).tolist()


def first_output(folder: str, how: str, cache: str) -> float:
    import torch

    load = loader(folder, how)
    if cache == "cold":
        os.posix_fadvise(os.open(Path(folder, "model.safetensors"), os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds(lambda: (model := load(), model(torch.tensor([[1, 2, 3, 4]]))))


def proportional() -> int:
    lines = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
    return 1024 * int(lines["Pss"].split()[0])


def worker(folder: str, how: str) -> int:
    """PSS over the imports. Both readings are taken while all workers are at the same point."""

    def meet() -> None:
        print(flush=True)
        input()

    load = loader(folder, how)
    meet()
    before = proportional()
    generate(model := load(), 2)
    meet()
    held = proportional() - before
    meet()
    del model
    return held


def three_workers(folder: Path, how: str) -> int:
    command = [sys.executable, __file__, "--child", "worker", folder, how]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    for _ in range(3):
        for process in workers:
            process.stdout.readline()
        for process in workers:
            print(file=process.stdin, flush=True)
    return sum(json.loads(process.communicate()[0]) for process in workers)


def held(folder: str, how: str, task: str) -> dict[str, int]:
    """Memory over the imports: the peak of loading and `task`, and what is resident and private after generating."""
    import peft

    import ptwm_hf

    load = loader(folder, how)
    before, private = reset_peak(), memory("RssAnon")
    model = load()
    if task == "merge":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        model = model.merge_and_unload()
    elif task == "compress":
        for weight in model.parameters():
            weight.data = weight.data.clone()  # as a model that was built or trained here has them
        reset_peak()
        ptwm_hf.compress_model(model)
    elif task == "save":
        with tempfile.TemporaryDirectory(dir=Path(folder).parent) as destination:
            model.save_pretrained(destination, compress=False)
    peak = memory("VmHWM") - before
    generate(model)
    gc.collect()
    return {
        "resident": memory("VmRSS") - before,
        "private": memory("RssAnon") - private,
        "peak": peak,
    }


def lora_step(folder: str, how: str, compiled: str) -> int:
    """The peak over the imports, from the load to the end of one step with gradient checkpointing."""
    import peft
    import torch

    load = loader(folder, how)
    if compiled == "compiled":  # the compiler's own imports
        torch.compile(lambda x: x.sin())(torch.ones(2))
    before, model = reset_peak(), load()
    torch.set_grad_enabled(True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
    for layer in model.get_base_model().model.layers if compiled == "compiled" else ():
        layer.compile()
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    tokens = torch.arange(LORA_TOKENS)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return memory("VmHWM") - before


def row(label: str, plain: float, ours: float, unit: float = MB, digits: int = 0) -> tuple[str, ...]:
    return label, f"{plain / unit:.{digits}f}", f"{ours / unit:.{digits}f}", f"{ours / plain:.2f}"


child = partial(in_child, __file__)


def starting(out: Path) -> None:
    rows = []
    for cache in ("warm", "cold"):
        entrants = {
            "plain": partial(child, "first_output", out / "llama-plain", "plain", cache),
            "mapped": partial(child, "first_output", out / "llama-huffman", "mapped", cache),
        }
        rows.append(row(f"{cache.capitalize()} page cache", *race(entrants, 3).values(), 1, 2))
    table("Load and first forward in a new process", ("", "Plain, s", "Mapped, s", "Ratio"), rows)


def serving(out: Path) -> None:
    plain = child("held", out / "llama-plain", "plain", "")["resident"]
    compressing = child("held", out / "llama-plain", "plain", "compress")
    merging = child("held", out / "llama-huffman", "kept", "merge")
    workers = three_workers(out / "llama-plain", "plain"), three_workers(out / "llama-huffman", "mapped")
    experts = (out / "moe-plain/model.safetensors").stat().st_size
    rows = [
        row("Three mapped workers, summed PSS", *workers),
        row("A mapped MoE's private memory", experts, child("held", out / "moe-huffman", "mapped", "")["private"]),
        *(
            row(
                f"After a kept load from {source}",
                plain,
                child("held", out / f"llama-{source}", "kept", "")["resident"],
            )
            for source in ("huffman", "rans", "plain")
        ),
        row("After a LoRA merge", plain, merging["resident"]),
        row(
            "Peak of that merge, beside the plain one",
            child("held", out / "llama-plain", "plain", "merge")["peak"],
            merging["peak"],
        ),
        row("After `compress_model`", plain, compressing["resident"]),
        row("Peak of `compress_model`", plain, compressing["peak"]),
        row(
            "Peak of a plain save of a kept model", plain, child("held", out / "llama-huffman", "kept", "save")["peak"]
        ),
    ]
    table("Memory over the imports", ("", "Plain, MB", "Compressed, MB", "Ratio"), rows)


def training(out: Path) -> None:
    pairs = (out / "llama-plain", "plain"), (out / "llama-huffman", "kept")
    rows = [
        row(mode.capitalize(), *(child("lora_step", *pair, mode) for pair in pairs)) for mode in ("eager", "compiled")
    ]
    table("Peak memory of a LoRA step", ("", "Plain, MB", "Kept, MB", "Ratio"), rows)


def main(out: Path, sections: list[str]) -> None:
    make(out)
    for section in sections or ["starting", "serving", "training"]:
        globals()[section](out)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    elif sys.argv[1:]:
        main(Path(sys.argv[1]), sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), [])
