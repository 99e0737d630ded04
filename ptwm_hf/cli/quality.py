"""`quality`: what a lossy checkpoint has lost."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ptwm_hf.api.checkpoints import Location
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.cli import output
from ptwm_hf.cli.output import Report
from ptwm_hf.errors import PtwmError
from ptwm_hf.quantize import data, generation, running
from ptwm_hf.quantize.checkpoints import load_kept, main_weights
from ptwm_hf.quantize.comparison import compare_on
from ptwm_hf.quantize.running import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CHARACTERS = 32  # for each token wanted; more than any tokenizer takes for one


def report(location: Location, against: Location, text: Path | None, tokens: int) -> Report:
    given = data.read_text(text, _CHARACTERS * tokens) if text else None
    prepare(location.threads)
    (model, size), (plain, plain_size) = _load(location), _load(against)
    if _vocabulary(plain) != _vocabulary(model):
        raise PtwmError(f"{location.name} and {against.name} have different vocabularies, so they cannot be compared")
    model.float()
    plain.float()
    if given is not None:
        batches = _start_of(given, plain, tokens)
    elif running.is_causal_lm(plain):
        batches = generation.text_to_compare_on(plain, tokens)
    else:
        raise PtwmError(f"{against.name}: {type(plain).__name__} cannot write a text to be judged on; pass --text FILE")
    count = sum(ids.numel() for batch in batches if (ids := batch.named("input_ids")) is not None)
    if count < 2:
        raise PtwmError(f"{text}: it needs at least two tokens")
    figures = {"bits": 8 * size / model.num_parameters(), "plain_bits": 8 * plain_size / plain.num_parameters()}
    figures |= dataclasses.asdict(compare_on(model, plain, batches))
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()}
    return {"source": location.name, "against": against.name, "text": text and str(text), "tokens": count} | finite


def render(found: Report) -> None:
    def figure(name: str, form: str) -> str:
        return "not finite" if found[name] is None else format(found[name], form)

    output.line(f"{found['source']} against {found['against']}")
    output.line(
        f"Text             {found['tokens']:,} tokens of {found['text'] or 'new text that the plain model wrote'}"
    )
    output.line(f"Bits a weight    {figure('bits', '.2f')} (plain: {figure('plain_bits', '.2f')})")
    if found["top1"] is not None:
        output.line(f"KL divergence    {figure('kl', '.4f')} nats a token")
        output.line(f"Top-1 agreement  {figure('top1', '.1%')}")
    if found["plain_perplexity"] is not None:
        output.line(f"Perplexity       {figure('perplexity', '.2f')} (plain: {figure('plain_perplexity', '.2f')})")
    output.line(f"Relative error   {figure('relative_error', '.4f')} of the outputs")
    output.line(f"Cosine           {figure('cosine', '.5f')}")


def prepare(threads: int | None) -> None:
    """For a command that runs a model: its threads, and no progress bars of transformers' where ours are off."""
    import transformers
    from huggingface_hub.utils import are_progress_bars_disabled

    torch.set_num_threads(threads or torch.get_num_threads())
    if are_progress_bars_disabled():
        transformers.logging.disable_progress_bar()


def _start_of(text: str, model: "PreTrainedModel", count: int) -> list[Batch]:
    """The first `count` tokens of the text, a row a batch."""
    batches = []
    for row in data.rows_of(model, data.tokens_of_texts(model, data.tokenizer_of(model), [text])):
        if count > 0:
            batches.append(data.batch_of(model, [row[:count]]))
        count -= len(row)
    return batches


def _load(location: Location) -> tuple["PreTrainedModel", int]:
    """Kept compressed, so that two models in float32 take no more room than their files; and its weights' size."""
    checkpoint = location.open()
    if checkpoint.is_single_file or not isinstance(checkpoint.tree, Folder):
        raise PtwmError(f"{location.name}: quality runs the model, so it needs the folder of a transformers model")
    weights = main_weights(checkpoint.tree, checkpoint.models, location.name)
    model = load_kept(checkpoint.tree.path, location.name, location.base_model)
    if not running.takes_tokens(model):
        raise PtwmError(
            f"{location.name}: quality judges models of text, which {type(model).__name__} is not. In Python, "
            "ptwm_hf.compare_models judges any model on its own inputs"
        )
    return model, sum(shard.source.size for shard in weights.shards.values())


def _vocabulary(model: "PreTrainedModel") -> int:
    return model.config.get_text_config().vocab_size
