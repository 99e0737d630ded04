"""`make demo`: compress a real model, load it back, check every bit, and generate text."""

import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import ptwm_hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def timed(label, work):
    start = time.perf_counter()
    result = work()
    print(f"{label:<42}{time.perf_counter() - start:6.2f} s")
    return result


def main(folder):
    source = Path(snapshot_download(MODEL, allow_patterns=["model.safetensors", "*config.json", "tokenizer.json"]))
    logging.disable_progress_bar()
    timed("Prepare the kernels (slow only once)", lambda: ptwm_hf.encode(torch.randn(999).bfloat16()))
    timed("Compress", lambda: ptwm_hf.compress_checkpoint(source, folder))
    AutoModelForCausalLM.from_pretrained(source)  # so that neither timing below includes imports
    plain = timed("Load the plain checkpoint", lambda: AutoModelForCausalLM.from_pretrained(source))
    model = timed("Load the compressed checkpoint", lambda: AutoModelForCausalLM.from_pretrained(folder))

    before, after = ((place / "model.safetensors").stat().st_size / 1e6 for place in (source, folder))
    print(f"\n{MODEL}: {before:.1f} MB -> {after:.1f} MB ({after / before:.3f})")
    pairs = list(zip(plain.parameters(), model.parameters(), strict=True))
    identical = sum(torch.equal(a.view(torch.int16), b.view(torch.int16)) for a, b in pairs)
    print(f"{identical} of {len(pairs)} tensors are identical, bit for bit")
    if identical != len(pairs):
        raise SystemExit("The weights differ.")

    tokenizer, question = AutoTokenizer.from_pretrained(folder), "What is the capital of France?"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(f"\n> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
