"""Reads `data=` in the forms that people have it in, tokenizes any text, and makes a model's batches of it."""

import codecs
import inspect
import io
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ptwm_hf.errors import PtwmError
from ptwm_hf.quantize import running
from ptwm_hf.quantize.running import Batch, FastMatmuls

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from transformers import BatchEncoding, BatchFeature, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | torch.Tensor | Iterable[object] | None
Sentence: TypeAlias = str | Sequence[str]  # a text, or a cross-encoder's pair of texts
_MOST_ITEMS = 65_536  # of a large data set, or of an iterator, which may be endless
_MOST_HELD_OUT = 4  # batches
_SENTENCES = 8  # in a batch of sentence-transformers
_TEXT_FIELDS = ("messages", "text")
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


class Batches(NamedTuple):
    """Batches to run, and what each adds to the count that a checkpoint records: its tokens, or 1."""

    batches: list[Batch]
    counts: list[int]
    source: str  # a key of `recipe.CALIBRATION_SOURCES`

    def split(self) -> "tuple[Batches, Batches]":
        """Split into those to calibrate on, and about a sixteenth to check the result on. One batch is not split."""
        total = len(self.batches)
        count = min(max(total // 16, 1), _MOST_HELD_OUT, total - 1)
        held_out = [(2 * number + 1) * (total - 1) // (2 * count) for number in range(count)]
        sizes = [sum(leaf.numel() for leaf in tree_leaves(tuple(x)) if torch.is_tensor(leaf)) for x in self.batches]
        sizes = sizes if self.source == "batches" else self.counts
        held_size = sum(sizes[number] for number in held_out)
        if held_size > max(sum(sizes) / 4, min(sizes)):  # as when a short text is one full row and a few more tokens
            held_out = [sizes.index(min(sizes))]
        return self._only([number for number in range(total) if number not in held_out]), self._only(held_out)

    def _only(self, numbers: list[int]) -> "Batches":
        return Batches([self.batches[n] for n in numbers], [self.counts[n] for n in numbers], self.source)


def batches_of(model: torch.nn.Module, data: Data, tokenizer: "Tokenizer", rows: int) -> Batches:
    """Make batches of `data`, in whichever form it has. Of text, `rows` rows make a batch."""
    items = [item for item in _items_of(data, model) if _text_of(item, model) is not None]
    if not items or all(torch.is_tensor(leaf) and not leaf.numel() for item in items for leaf in tree_leaves(item)):
        raise ValueError("data is empty")
    if _is_sentence_transformer(model):
        sentences = [text for item in items if _is_sentence(text := _text_of(item, model))]
        if len(sentences) == len(items):
            return _of_sentences(model, sentences)
    is_for_text = running.takes_tokens(model) or tokenizer is not None
    plain_texts: list[str] = []
    conversations: list[Conversation] = []
    sequences: list[Tokens] = []
    batches: list[Batch] = []
    for item in items:
        if is_for_text and (tokens := _tokens_of(item)) is not None:
            sequences.append(tokens)
        elif isinstance(text := _text_of(item, model), str):
            plain_texts.append(text)
        elif _is_conversation(text):
            conversations.append(text)
        else:
            batches += [_with_decoder_inputs(model, batch) for batch in _batches_in(item, model)]
    if plain_texts or conversations:
        tokenizer = tokenizer_of(model) if tokenizer is None else tokenizer
        inner = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        sequences += tokens_of_texts(model, inner, _sample_of(plain_texts)) if plain_texts else []
        sequences += _tokens_of_conversations(inner, conversations) if conversations else []
    of_text, counts = _batches_of_rows(model, sequences, rows) if sequences else ([], [])
    if batches:
        return Batches(batches + of_text, [1] * (len(batches) + len(of_text)), "batches")
    return Batches(of_text, counts, "text")


def _items_of(data: Data, model: torch.nn.Module) -> list[object]:
    """Make a list of `data`, with each text file read."""
    items: Sequence[object]
    if isinstance(data, Mapping):
        items = _rows_of_columns(data)
    elif isinstance(data, torch.Tensor):
        are_rows = running.takes_tokens(model) and data.dim() == 2 and not data.is_floating_point()
        items = list(data) if are_rows else [data]
    elif (
        isinstance(data, str | os.PathLike)
        or _is_conversation(data)
        or _is_call(data, model)
        or (running.takes_tokens(model) and _tokens_of(data))
    ):
        items = [data]
    elif isinstance(data, Sized) and len(data) > _MOST_ITEMS and hasattr(data, "__getitem__"):
        items = [data[number] for number in pick_evenly(range(len(data)), _MOST_ITEMS)]
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        items = list(itertools.islice(data, _MOST_ITEMS))
    else:
        raise TypeError(f"data must hold texts or batches, which a {type(data).__name__} does not")
    return [read_text(Path(item)) if isinstance(item, os.PathLike) else item for item in items]


def _rows_of_columns(columns: Mapping[str, object]) -> list[object]:
    """Cut a slice of a data set, or a tokenizer's output without tensors, into rows. Anything else is one batch."""
    for name in ("input_ids", *_TEXT_FIELDS):
        column = columns.get(name)
        if isinstance(column, list) and any(isinstance(entry, str | list) for entry in column):
            if name in _TEXT_FIELDS:
                return [{name: text} for text in column]
            if not any("pixel" in key or "features" in key for key in columns):
                masks = given if isinstance(given := columns.get("attention_mask"), list) else [None] * len(column)
                return [{name: row, "attention_mask": mask} for row, mask in zip(column, masks, strict=True)]
    return [columns]


def _tokens_of(item: object) -> Tokens | None:
    """Return the ids of a single row, without its padding; or None if the item is not one."""
    row, mask = (item.get("input_ids"), item.get("attention_mask")) if isinstance(item, Mapping) else (item, None)
    if isinstance(row, torch.Tensor | np.ndarray) and row.ndim == 1:
        row = row.tolist()
    if not isinstance(row, list | tuple) or not all(isinstance(token, numbers.Integral) for token in row):
        return None
    return [int(token) for token in (row if mask is None else itertools.compress(row, mask))]


def _text_of(item: object, model: torch.nn.Module) -> object:
    """Return a row's text or conversation, or None if that is missing; or else the item, which may be one itself."""
    if not isinstance(item, Mapping) or not any(name in item for name in _TEXT_FIELDS):
        return item
    arguments = inspect.signature(running.forward_module(model).forward).parameters
    fields = {name: item[name] for name in _TEXT_FIELDS if name in item and name not in arguments}
    for value in fields.values():
        if isinstance(value, str) or _is_conversation(value):
            return value
    if "input_ids" in item or any(name in arguments for name in item):
        return item
    for name, value in fields.items():
        if value is not None and not (isinstance(value, list) and not value):
            raise TypeError(f"a row's {name!r} must be a text or a conversation, not {type(value).__name__}")
    return None


def _is_conversation(item: object) -> TypeGuard[Conversation]:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(x, Mapping) and "role" in x for x in item)


def _is_call(item: object, model: torch.nn.Module) -> TypeGuard[Batch]:
    """Whether it is `(args, kwargs)` as a hook records them, and not two arguments."""
    if not (isinstance(item, tuple | list) and len(item) == 2):
        return False
    args, kwargs = item
    if not isinstance(args, tuple) or not isinstance(kwargs, Mapping):
        return False
    try:
        inspect.signature(running.forward_module(model).forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _batches_in(item: object, model: torch.nn.Module) -> list[Batch]:
    if _is_call(item, model):
        return [Batch(item[0], dict(item[1]))]
    if isinstance(item, Mapping):
        parts = _samples_of(item) if _is_processed(item) else [dict(item)]
        return [Batch((part,), {}) if _is_sentence_transformer(model) else Batch((), part) for part in parts]
    if isinstance(item, tuple | list):
        return [Batch(tuple(item), {})]
    if isinstance(item, torch.Tensor):
        return [Batch((item,), {})]
    raise TypeError(f"data must hold texts, conversations, token ids or batches; not {type(item).__name__}")


def _is_processed(item: object) -> "TypeGuard[BatchEncoding | BatchFeature]":
    return hasattr(item, "convert_to_tensors")


def _samples_of(processed: "BatchEncoding | BatchFeature") -> list[dict[str, object]]:
    """Cut the output of a processor or a tokenizer, which may be a whole data set, into batches of a few samples.

    It stays whole unless each of its tensors has one entry for each sample.
    """
    features = dict(type(processed)(dict(processed), tensor_type="pt"))
    lengths = {len(value) if torch.is_tensor(value) and value.dim() else None for value in features.values()}
    if len(lengths) != 1 or not (count := lengths.pop()):
        return [features]
    size = min(max(count // 4, 1), 4)
    return [{name: value[at : at + size] for name, value in features.items()} for at in range(0, count, size)]


def _is_sentence_transformer(model: torch.nn.Module) -> "TypeGuard[SentenceTransformer]":
    """Whether it is a model that tokenizes for itself, and takes one dictionary of features."""
    is_theirs = any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__)
    return is_theirs and isinstance(model, torch.nn.Sequential)


def _is_sentence(item: object) -> TypeGuard[Sentence]:
    return isinstance(item, str) or (isinstance(item, list | tuple) and all(isinstance(text, str) for text in item))


def _of_sentences(model: "SentenceTransformer", sentences: Sequence[Sentence]) -> Batches:
    if len(single := [sentence for sentence in sentences if isinstance(sentence, str)]) == len(sentences):
        sentences = _pieces_of(single, 4 * ROW)
    characters = sum(len("".join(sentence)) for sentence in sentences)
    chosen = pick_evenly(sentences, len(sentences) * 4 * MOST_TOKENS // max(characters, 1))
    size = min(max(len(chosen) // 2, 1), _SENTENCES)
    tokenize = getattr(model, "preprocess" if hasattr(model, "preprocess") else "tokenize")  # the latter before 5.4
    features = [dict(tokenize(chosen[at : at + size])) for at in range(0, len(chosen), size)]
    counts = [int(x["attention_mask"].sum()) if "attention_mask" in x else x["input_ids"].numel() for x in features]
    return Batches([Batch((x,), {}) for x in features], counts, "text")


# Text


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

    if not running.takes_tokens(model):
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


def _pieces_of(texts: Sequence[str], size: int) -> list[str]:
    """Cut the texts into pieces of at most `size` characters."""
    pieces = [piece for text in texts for at in range(0, len(text), size) if (piece := text[at : at + size]).strip()]
    if not pieces:
        raise ValueError("the text is empty")
    return pieces


def _sample_of(texts: Sequence[str]) -> list[str]:
    """Take pieces from all over the texts: enough for `MOST_TOKENS`, so that a huge file need not be tokenized."""
    pieces = _pieces_of(texts, _PIECE)
    return pick_evenly(pieces, len(pieces) * _CHARACTERS * MOST_TOKENS // sum(map(len, pieces)) + 1)


def tokens_of_texts(model: torch.nn.Module, tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str]) -> list[Tokens]:
    """Tokenize texts. For a causal model they run together; other models get a sequence for each short piece."""
    length = row_length(model)
    if not running.is_causal_lm(model):
        return tokenizer(_pieces_of(texts, 4 * length), truncation=True, max_length=length - 2).input_ids
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    encoded = tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids
    return [start + list(itertools.chain.from_iterable(encoded))]


def _tokens_of_conversations(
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
    if not running.is_causal_lm(model):
        return [tokens[at : at + length] for tokens in sequences for at in range(0, len(tokens), length)]
    tokens = list(itertools.chain.from_iterable(sequences))
    prefix = tokens[:1] if tokens[:1] == [running.config_value(model, "bos_token_id")] else []
    room = length - len(prefix)
    return [prefix + tokens[at : at + room] for at in range(len(prefix), len(tokens), room)]


def _batches_of_rows(model: torch.nn.Module, sequences: Sequence[Tokens], rows: int) -> tuple[list[Batch], list[int]]:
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
    if not running.takes_tokens(model):  # a module of the user's own
        takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
        return Batch((tokens,), {"attention_mask": mask} if takes_mask else {})
    arguments: dict[str, object] = {"input_ids": tokens}
    if not (running.is_causal_lm(model) and mask.all()):
        arguments["attention_mask"] = mask
    return _with_decoder_inputs(model, Batch((), arguments))


def pick_evenly(items: Sequence[Item], most: int) -> list[Item]:
    """Pick at most so many of the items, and at least one, evenly from all over them."""
    count = min(len(items), max(most, 1))
    return [items[number * len(items) // count] for number in range(count)]


def _with_decoder_inputs(model: torch.nn.Module, batch: Batch) -> Batch:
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
