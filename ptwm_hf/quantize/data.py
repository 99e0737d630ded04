"""Reads `data=` in the forms that people have it in, and makes batches of it."""

import inspect
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ptwm_hf.quantize import running, texts
from ptwm_hf.quantize.running import Batch
from ptwm_hf.quantize.texts import Conversation, Tokens

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from transformers import BatchEncoding, BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

    Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | torch.Tensor | Iterable[object] | None
Sentence: TypeAlias = str | Sequence[str]  # a text, or a cross-encoder's pair of texts
_MOST_ITEMS = 65_536  # of a large data set, or of an iterator, which may be endless
_MOST_HELD_OUT = 4  # batches
_SENTENCES = 8  # in a batch of sentence-transformers
_TEXT_FIELDS = ("messages", "text")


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
    is_for_text = texts.takes_tokens(model) or tokenizer is not None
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
            batches += [texts.with_decoder_inputs(model, batch) for batch in _batches_in(item, model)]
    if plain_texts or conversations:
        tokenizer = texts.tokenizer_of(model) if tokenizer is None else tokenizer
        inner = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        sequences += texts.tokens_of_texts(model, inner, texts.sample_of(plain_texts)) if plain_texts else []
        sequences += texts.tokens_of_conversations(inner, conversations) if conversations else []
    of_text, counts = texts.batches_of(model, sequences, rows) if sequences else ([], [])
    if batches:
        return Batches(batches + of_text, [1] * (len(batches) + len(of_text)), "batches")
    return Batches(of_text, counts, "text")


def _items_of(data: Data, model: torch.nn.Module) -> list[object]:
    """Make a list of `data`, with each text file read."""
    items: Sequence[object]
    if isinstance(data, Mapping):
        items = _rows_of_columns(data)
    elif isinstance(data, torch.Tensor):
        are_rows = texts.takes_tokens(model) and data.dim() == 2 and not data.is_floating_point()
        items = list(data) if are_rows else [data]
    elif (
        isinstance(data, str | os.PathLike)
        or _is_conversation(data)
        or _is_call(data, model)
        or (texts.takes_tokens(model) and _tokens_of(data))
    ):
        items = [data]
    elif isinstance(data, Sized) and len(data) > _MOST_ITEMS and hasattr(data, "__getitem__"):
        items = [data[number] for number in texts.pick_evenly(range(len(data)), _MOST_ITEMS)]
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        items = list(itertools.islice(data, _MOST_ITEMS))
    else:
        raise TypeError(f"data must hold texts or batches, which a {type(data).__name__} does not")
    return [texts.read_text(Path(item)) if isinstance(item, os.PathLike) else item for item in items]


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
        sentences = texts.pieces_of(single, 4 * texts.ROW)
    characters = sum(len("".join(sentence)) for sentence in sentences)
    chosen = texts.pick_evenly(sentences, len(sentences) * 4 * texts.MOST_TOKENS // max(characters, 1))
    size = min(max(len(chosen) // 2, 1), _SENTENCES)
    tokenize = getattr(model, "preprocess" if hasattr(model, "preprocess") else "tokenize")  # the latter before 5.4
    features = [dict(tokenize(chosen[at : at + size])) for at in range(0, len(chosen), size)]
    counts = [int(x["attention_mask"].sum()) if "attention_mask" in x else x["input_ids"].numel() for x in features]
    return Batches([Batch((x,), {}) for x in features], counts, "text")
