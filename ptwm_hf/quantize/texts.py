"""Turns texts, conversations and rows of token ids into a model's batches."""

import codecs
import inspect
import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import torch

from ptwm_hf.errors import PtwmError
from ptwm_hf.quantize import running
from ptwm_hf.quantize.running import Batch, FastMatmuls

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Item = TypeVar("Item")
Conversation = Sequence[Mapping[str, object]]
Tokens = list[int]
ROW = 256  # tokens
MOST_TOKENS = 65_536  # of a text that are calibrated on
_PIECE = 1 << 14  # characters; a long text is sampled in such pieces
_CHARACTERS = 16  # for each token that is wanted: so many are tokenized
_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
_TRANSCRIPT_TOKENS = 64  # of a transcript or a caption
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_decoder_position_embeddings", "max_seq_len")
_ENCODINGS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def takes_tokens(model: torch.nn.Module) -> bool:
    return getattr(running.forward_module(model), "main_input_name", None) == "input_ids"


def is_causal_lm(model: torch.nn.Module) -> bool:
    """Whether it is a causal language model."""
    can_generate = getattr(running.forward_module(model), "can_generate", None)
    return bool(
        can_generate
        and can_generate()
        and takes_tokens(model)
        and not running.config_value(model, "is_encoder_decoder")
    )


def row_length(model: torch.nn.Module) -> int:
    """Return the tokens of a row: `ROW`, unless the model has fewer positions."""
    limits = (running.config_value(model, name) for name in _POSITION_LIMITS)
    return min([ROW, *(limit for limit in limits if limit is not None and limit > 1)])


def read_text(path: Path, most: int = -1) -> str:
    """Read up to `most` characters of a file. It is UTF-8, unless it starts with another byte order mark."""
    with open(path.expanduser(), "rb") as file:
        start = file.peek(4)
        encoding = next((name for mark, name in _ENCODINGS.items() if start.startswith(mark)), "utf-8-sig")
        try:
            text = io.TextIOWrapper(file, encoding).read(most)
        except UnicodeDecodeError:
            text = None
    if text is None or "\0" in text[:100]:  # as in UTF-16 without a mark
        raise PtwmError(f"{path}: it is not UTF-8 text, nor UTF-16 with a byte order mark")
    if not text.strip():
        raise PtwmError(f"{path}: it is empty")
    return text


def tokenizer_of(model: torch.nn.Module) -> "PreTrainedTokenizerBase":
    """Load the tokenizer from where the model was loaded. No code of the checkpoint's is run."""
    from transformers import AutoTokenizer

    if not takes_tokens(model):
        raise PtwmError(
            f"{type(model).__name__} takes no text. Pass batches of its inputs as data=; or if it takes token ids, "
            "pass tokenizer= with the texts"
        )
    name, revision = getattr(model, "name_or_path", None), getattr(model.config, "_commit_hash", None)
    problem = "it has no tokenizer files"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False) if name else None
        if tokenizer is not None and len(tokenizer) > len(tokenizer.get_added_vocab()) + 8:  # else it was made up
            return tokenizer
    except (OSError, ValueError, TypeError, KeyError) as error:
        problem = str(error).strip().partition("\n")[0]
    raise PtwmError(
        f"{name or 'this model'}: text needs the model's tokenizer, which does not load ({problem}). Load it "
        "yourself, and pass tokenizer= to quantize_model, or rows of token ids as data="
    )


def pieces_of(texts: Sequence[str], size: int) -> list[str]:
    """Cut the texts into pieces of at most `size` characters."""
    pieces = [piece for text in texts for at in range(0, len(text), size) if (piece := text[at : at + size]).strip()]
    if not pieces:
        raise ValueError("the text is empty")
    return pieces


def sample_of(texts: Sequence[str]) -> list[str]:
    """Take pieces from all over the texts: enough for `MOST_TOKENS`, so that a huge file need not be tokenized."""
    pieces = pieces_of(texts, _PIECE)
    return pick_evenly(pieces, len(pieces) * _CHARACTERS * MOST_TOKENS // sum(map(len, pieces)) + 1)


def tokens_of_texts(model: torch.nn.Module, tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str]) -> list[Tokens]:
    """Tokenize texts. For a causal model they run together; other models get a sequence for each short piece."""
    length = row_length(model)
    if not is_causal_lm(model):
        return tokenizer(pieces_of(texts, 4 * length), truncation=True, max_length=length - 2).input_ids
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    encoded = tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids
    return [start + list(itertools.chain.from_iterable(encoded))]


def tokens_of_conversations(
    tokenizer: "PreTrainedTokenizerBase", conversations: Sequence[Conversation]
) -> list[Tokens]:
    if not tokenizer.chat_template:
        raise ValueError("data holds conversations, but the tokenizer has no chat template; pass texts instead")
    chosen = pick_evenly(conversations, MOST_TOKENS // 16)
    texts = [tokenizer.apply_chat_template(list(messages), tokenize=False) for messages in chosen]
    return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids


def rows_of(model: torch.nn.Module, sequences: Sequence[Tokens]) -> list[Tokens]:
    """Cut the sequences into rows.

    For a causal model they run together first; and if they begin with its start token, so does each row.
    """
    length = row_length(model)
    if not is_causal_lm(model):
        return [tokens[at : at + length] for tokens in sequences for at in range(0, len(tokens), length)]
    tokens = list(itertools.chain.from_iterable(sequences))
    prefix = tokens[:1] if tokens[:1] == [running.config_value(model, "bos_token_id")] else []
    room = length - len(prefix)
    return [prefix + tokens[at : at + room] for at in range(len(prefix), len(tokens), room)]


def batches_of(model: torch.nn.Module, sequences: Sequence[Tokens], rows: int) -> tuple[list[Batch], list[int]]:
    """Batch up to `MOST_TOKENS` from all over the sequences, `rows` rows at a time; and count each batch's tokens."""
    if not (found := rows_of(model, sequences)):
        raise ValueError("data holds no tokens")
    found = pick_evenly(found, len(found) * MOST_TOKENS // sum(map(len, found)))
    rows = min(rows, max(len(found) // 8, 1))  # a batch is held out, which must not be much of a short text
    parts = [found[at : at + rows] for at in range(0, len(found), rows)]
    return [batch_of(model, part) for part in parts], [sum(map(len, part)) for part in parts]


def batch_of(model: torch.nn.Module, rows: Sequence[Tokens]) -> Batch:
    """Pad the rows, and make them the arguments that the model takes."""
    vocabulary, padding = running.config_value(model, "vocab_size") or 0, running.config_value(model, "pad_token_id")
    lowest, highest = min(map(min, rows)), max(map(max, rows))
    if lowest < 0 or 0 < vocabulary <= highest:
        raise ValueError(f"data has the token {lowest if lowest < 0 else highest}, which the model does not know")
    padding = padding if padding is not None and 0 <= padding < vocabulary else 0
    width = max(map(len, rows))
    tokens = torch.tensor([row + [padding] * (width - len(row)) for row in rows], device="cpu")
    mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device="cpu")
    if not takes_tokens(model):  # a module of the user's own
        takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
        return Batch((tokens,), {"attention_mask": mask} if takes_mask else {})
    arguments: dict[str, object] = {"input_ids": tokens}
    if not (is_causal_lm(model) and mask.all()):
        arguments["attention_mask"] = mask
    return with_decoder_inputs(model, Batch((), arguments))


def pick_evenly(items: Sequence[Item], most: int) -> list[Item]:
    """Pick at most so many of the items, and at least one, evenly from all over them."""
    count = min(len(items), max(most, 1))
    return [items[number * len(items) // count] for number in range(count)]


def with_decoder_inputs(model: torch.nn.Module, batch: Batch) -> Batch:
    """Add `decoder_input_ids` if the batch needs them. The decoder repeats a text, and describes anything else."""
    if batch.args or batch.kwargs.keys() & _DECODER_INPUTS or not running.config_value(model, "is_encoder_decoder"):
        return batch
    owner = cast("PreTrainedModel", running.forward_module(model))
    if (tokens := batch.named("input_ids")) is not None:
        start = (
            running.config_value(model, "decoder_start_token_id") or running.config_value(model, "pad_token_id") or 0
        )
        written = torch.nn.functional.pad(tokens[:, :-1], (1, 0), value=start)
    elif owner.can_generate():
        written = _generated(owner, batch)
    else:
        return batch
    return Batch((), batch.kwargs | {"decoder_input_ids": written})


@torch.no_grad()
def _generated(model: "PreTrainedModel", batch: Batch) -> torch.Tensor:
    def placed(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    inputs = {name: placed(value) for name, value in batch.kwargs.items()}
    count = min(_TRANSCRIPT_TOKENS, row_length(model) // 2)  # the decoder's prompt needs positions too
    with running.evaluating(model), FastMatmuls():
        output = model.generate(**inputs, max_new_tokens=count, num_beams=1, return_dict_in_generate=True)
    return output["sequences"][:, :-1].cpu()
