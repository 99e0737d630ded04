"""Token batches for a transformers model: text that it writes itself, or the user's."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ptwm_hf.errors import PtwmError
from ptwm_hf.quantize import calibration

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Item = TypeVar("Item")
ROW = 256  # tokens
OWN_TOKENS, MOST_TOKENS = 16_384, 65_536
_PIECE = 1 << 14  # characters; a long text is sampled in such pieces


def writes_text(model: object) -> bool:
    """Whether it is a causal language model."""
    can_generate, config = getattr(model, "can_generate", None), getattr(model, "config", None)
    takes_tokens = getattr(model, "main_input_name", None) == "input_ids"
    return bool(can_generate and can_generate() and takes_tokens and not getattr(config, "is_encoder_decoder", False))


def row_length(model: "PreTrainedModel") -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(positions, ROW) if isinstance(positions, int) and positions > 1 else ROW


def written(model: "PreTrainedModel", count: int, seed: int, advance: Callable[[], object]) -> torch.Tensor:
    """About `count` tokens in rows, drawn from the model's own distribution. `advance` is called for each column.

    A row starts from a random token, for variety. In every other row the model's start token comes before that,
    since some models are always given one and others never.
    """
    from transformers import GenerationConfig, LogitsProcessorList

    config, generator, length = model.config.get_text_config(), torch.Generator().manual_seed(seed), row_length(model)
    starts = torch.randint(config.vocab_size, (max(count // length, 1), 1), generator=generator, device="cpu")
    starts, first = starts.to(model.device), getattr(config, "bos_token_id", None)
    prompts = starts.clone()
    if isinstance(first, int) and 0 <= first < config.vocab_size:
        prompts[1::2] = first

    def choose(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Draws with a generator of its own, and leaves a greedy search no other choice."""
        chosen = calibration.draw(scores.softmax(-1).nan_to_num(1), generator)
        chosen = starts.where(prompts != starts, chosen) if tokens.shape[1] == 1 else chosen
        advance()
        return torch.zeros_like(scores).scatter_(1, chosen, 1)

    owner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model
    own, owner.generation_config = owner.generation_config, GenerationConfig()  # which has no penalty and no end
    try:
        with torch.no_grad(), calibration.quick_products(model):
            options = {
                "max_new_tokens": length - 1,
                "logits_processor": LogitsProcessorList([choose]),
                "use_cache": True,
            }
            return owner.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options).cpu()
    finally:
        owner.generation_config = own


def tokenizer_of(name: str, revision: str | None = None) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    problem = "it has no tokenizer files"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False) if name else None
        if tokenizer is not None and len(tokenizer) > len(tokenizer.get_added_vocab()) + 8:  # else it was made up
            return tokenizer
    except (OSError, ValueError, TypeError, KeyError) as error:
        problem = str(error).strip().partition("\n")[0]
    raise PtwmError(f"{name or 'this model'}: text needs the model's tokenizer, which does not load: {problem}")


def rows_of(tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str], length: int) -> list[torch.Tensor]:
    """The texts run together, in rows of `length` tokens and a shorter last one. Each starts as the tokenizer's do."""
    prefix = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    encoded = tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids
    tokens, step = list(itertools.chain.from_iterable(encoded)), length - len(prefix)
    return [torch.tensor(prefix + tokens[at : at + step], device="cpu") for at in range(0, len(tokens), step)]


def batches_of(model: "PreTrainedModel", texts: Sequence[str], rows: int) -> list[dict[str, Any]]:
    """Up to `MOST_TOKENS`, from all over the texts, `rows` at a time."""
    if not hasattr(model, "name_or_path") or getattr(model, "main_input_name", None) != "input_ids":
        raise PtwmError(f"{type(model).__name__} takes no text; pass batches of its inputs as data=")
    tokenizer = tokenizer_of(model.name_or_path, getattr(model.config, "_commit_hash", None))
    length = row_length(model)
    size = _PIECE if writes_text(model) else 4 * length
    pieces = [text[at : at + size] for text in texts for at in range(0, len(text), size)]
    if not "".join(pieces[:1000]).strip():
        raise ValueError("the calibration text is empty")
    pieces = _spread(pieces, len(pieces) * 16 * MOST_TOKENS // sum(map(len, pieces)) + 1)
    if writes_text(model):
        return in_batches(_spread(rows_of(tokenizer, pieces, length), MOST_TOKENS // length), rows)
    encoded = tokenizer(pieces, truncation=True, max_length=length - 2).input_ids
    found = [torch.tensor(row) for row in _spread(encoded, len(encoded) * MOST_TOKENS // sum(map(len, encoded)))]
    batches = []
    for at in range(0, len(found), rows):
        part = found[at : at + rows]
        tokens = torch.nn.utils.rnn.pad_sequence(part, True, tokenizer.pad_token_id or 0)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in part], True)
        answers = {"labels": tokens} if hasattr(model, "prepare_decoder_input_ids_from_labels") else {}
        batches.append({"input_ids": tokens, "attention_mask": mask} | answers)
    return batches


def in_batches(rows: Sequence[torch.Tensor] | torch.Tensor, size: int) -> list[dict[str, Any]]:
    alike = (torch.stack(list(same)) for _, same in itertools.groupby(rows, len))
    return [{"input_ids": part, "use_cache": False} for tokens in alike for part in tokens.split(size)]


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), max(most, 1))
    return [items[number * len(items) // count] for number in range(count)]
