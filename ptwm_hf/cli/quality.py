"""`quality`: what a lossy checkpoint has lost, as a language model."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ptwm_hf.api import quality, texts
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.lossy_checkpoints import load_model
from ptwm_hf.api.quantization import progress
from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.cli import output
from ptwm_hf.cli.output import Report
from ptwm_hf.config import PtwmConfig
from ptwm_hf.errors import PtwmError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CHARACTERS = 32  # for each token wanted; more than any tokenizer takes for one


def report(location: Location, against: Location, text: Path | None, tokens: int) -> Report:
    given = read_text(text, _CHARACTERS * tokens) if text else None
    prepare(location.threads)
    (model, size), (plain, plain_size) = _load(location), _load(against)
    if (vocabulary := _vocabulary(plain)) != _vocabulary(model):
        raise PtwmError(f"{location.name} and {against.name} have different vocabularies, so they cannot be compared")
    length = texts.row_length(plain)
    if given is None:
        with progress("Writing text", length - 1) as advance:
            rows = list(texts.written(plain, tokens, quality.SEED, advance))
    else:
        rows = texts.rows_of(texts.tokenizer_of(plain.name_or_path), [given], length)
        rows = list(torch.cat(rows)[:tokens].split(length)) if rows else []
        if not rows or len(rows[0]) < 2 or max(int(row.max()) for row in rows) >= vocabulary:
            raise PtwmError(f"{text}: it needs at least two tokens, and only tokens that the model knows")
    with progress("Comparing", len(rows)) as advance:
        found = quality.compare(model.float(), plain.float(), rows, advance)
    figures = {"bits": 8 * size / model.num_parameters(), "plain_bits": 8 * plain_size / plain.num_parameters()}
    finite = {name: value if math.isfinite(value) else None for name, value in (figures | found._asdict()).items()}
    return {"source": location.name, "against": against.name, "text": text and str(text)} | finite


def render(found: Report) -> None:
    def figure(name: str, form: str) -> str:
        return "not finite" if found[name] is None else format(found[name], form)

    output.line(f"{found['source']} against {found['against']}")
    output.line(
        f"Text             {found['tokens']:,} tokens of {found['text'] or 'new text that the plain model wrote'}"
    )
    output.line(f"Bits a weight    {figure('bits', '.2f')} (plain: {figure('plain_bits', '.2f')})")
    output.line(f"KL divergence    {figure('kl', '.4f')} nats a token")
    output.line(f"Top-1 agreement  {figure('top1', '.1%')}")
    output.line(f"Perplexity       {figure('perplexity', '.2f')} (plain: {figure('plain_perplexity', '.2f')})")


def read_text(path: Path, most: int = -1) -> str:
    try:
        with open(path.expanduser(), encoding="utf-8") as file:
            text = file.read(most)
    except UnicodeDecodeError:
        raise PtwmError(f"{path}: it is not UTF-8 text") from None
    if not text.strip():
        raise PtwmError(f"{path}: it is empty")
    return text


def prepare(threads: int | None) -> None:
    """For a command that runs a model: its threads, and no progress bars of transformers' where ours are off."""
    import transformers
    from huggingface_hub.utils import are_progress_bars_disabled

    torch.set_num_threads(threads or torch.get_num_threads())
    if are_progress_bars_disabled():
        transformers.logging.disable_progress_bar()


def _load(location: Location) -> tuple["PreTrainedModel", int]:
    """Kept compressed, so that two models in float32 take no more room than their files; and its weights' size."""
    checkpoint = location.open()
    own = next((weights for weights in checkpoint.models if names.family(weights.entry) == "model"), None)
    if not own or checkpoint.is_single_file or not isinstance(checkpoint.tree, Folder):
        raise PtwmError(f"{location.name}: quality runs the model, so it needs the folder of a transformers model")
    config = PtwmConfig(keep_compressed=True, base_model=location.base_model)
    model = load_model(checkpoint.tree.path, location.name, config)
    if not texts.writes_text(model):
        raise PtwmError(f"{location.name}: quality judges causal language models, which {type(model).__name__} is not")
    return model, sum(shard.source.size for shard in own.shards.values())


def _vocabulary(model: "PreTrainedModel") -> int:
    return model.config.get_text_config().vocab_size
