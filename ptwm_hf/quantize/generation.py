"""Has a causal language model write its own calibration text."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import torch

from ptwm_hf import nn, progress
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.errors import PtwmError
from ptwm_hf.layouts.base import Decoder, Layout
from ptwm_hf.layouts.device.layout import decode_to
from ptwm_hf.layouts.source import Source
from ptwm_hf.quantize import running
from ptwm_hf.quantize.data import row_length
from ptwm_hf.quantize.running import Batch, FastMatmuls
from ptwm_hf.quantize.scratch import Scratch, ScratchTensor
from ptwm_hf.quantize.weights import Weight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CALIBRATION_SEED, _COMPARISON_SEED = 0, 1
_UNTRAINED = 1 / 16  # of the median length of an embedding
_RESERVE = 3 << 30  # bytes of a GPU that are left for the work
_WINDOW = 1 << 24  # elements converted at a time


@torch.no_grad()
def write_text(model: torch.nn.Module, count: int, seed: int, scratch: Scratch) -> torch.Tensor:
    """Draw about `count` tokens in rows from the model's own distribution. Its attention cache lies in `scratch`.

    A row starts from a random token, for variety. In every other row the model's start token comes before that,
    since some models are always given one and others never.
    """
    from transformers import GenerationConfig, LogitsProcessorList

    owner = cast("PreTrainedModel", running.forward_module(model))
    owner = owner.get_base_model() if hasattr(owner, "get_base_model") else owner  # of a PEFT model
    generator, length = torch.Generator().manual_seed(seed), row_length(owner)
    config = owner.config.get_text_config()
    starts = _trained_tokens(owner, max(count // length, 1), generator)
    prompts, first = starts.clone(), getattr(config, "bos_token_id", None)
    if isinstance(first, int) and 0 <= first < config.vocab_size:
        prompts[1::2] = first

    def choose(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Draw with a generator of our own, and leave a greedy search no other choice."""
        chosen = running.draw(scores.softmax(-1).nan_to_num_(1), generator)
        if tokens.shape[1] == 1:  # after the start token comes the row's random one
            chosen = starts.where(prompts != starts, chosen)
        advance()
        return scores.zero_().scatter_(1, chosen, 1)

    options = {"max_new_tokens": length - 1, "logits_processor": LogitsProcessorList([choose]), "use_cache": True}
    own, owner.generation_config = owner.generation_config, GenerationConfig()  # which has no penalty and no end
    try:
        with progress.stage("Writing text", length - 1) as advance, _cache_in(scratch, owner, length), FastMatmuls():
            return owner.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options).cpu()
    except (PtwmError, OSError, MemoryError):
        raise
    except Exception as error:
        raise PtwmError(
            f"{type(owner).__name__} cannot write its own text, as its generate() fails with {type(error).__name__}; "
            "give it a text, with --calibration-text (--text for quality), or data= in Python"
        ) from error
    finally:
        owner.generation_config = own


def text_to_compare_on(model: torch.nn.Module, count: int) -> list[Batch]:
    """Write about `count` tokens from another seed than the calibration text's, a row a batch."""
    with running.evaluating(model), Scratch() as scratch:
        return [Batch((), {"input_ids": row[None]}) for row in write_text(model, count, _COMPARISON_SEED, scratch)]


def _trained_tokens(model: "PreTrainedModel", count: int, generator: torch.Generator) -> torch.Tensor:
    """Draw random tokens, as [count, 1]. Untrained ones, whose embedding is near zero, are passed over."""
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (2 * count, 1), generator=generator, device="cpu").to(model.device)
    lengths = model.get_input_embeddings()(tokens).float().flatten(1).norm(dim=1).to(tokens.device)
    is_untrained = lengths < _UNTRAINED * lengths.median()
    return tokens[is_untrained.int().argsort(stable=True)[:count]]


@contextlib.contextmanager
def _cache_in(scratch: Scratch, model: torch.nn.Module, length: int) -> Iterator[None]:
    """Move the ordinary attention layers of the cache that `generate` makes to `scratch`, for rows of `length`."""
    from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

    def is_ordinary(layer: DynamicLayer) -> bool:
        is_whole = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window >= length
        return (type(layer) is DynamicLayer or is_whole) and not layer.is_initialized

    def replace_layers(module: torch.nn.Module, args: object, kwargs: dict[str, object]) -> None:
        cache = next((value for value in kwargs.values() if isinstance(value, Cache)), None)  # its name varies
        layers = getattr(cache, "layers", [])
        for number, layer in enumerate(layers):
            if is_ordinary(layer):
                layers[number] = _scratch_layer_class()(scratch, length, layer.is_sliding)

    with model.register_forward_pre_hook(replace_layers, with_kwargs=True):
        yield


@functools.cache
def _scratch_layer_class() -> type:
    """Define the class of a cache layer in scratch space. Its base needs transformers, which is slow to import."""
    from transformers.cache_utils import DynamicLayer

    class ScratchLayer(DynamicLayer):
        """One layer's keys and values, each stored as [position, row, head, channel], so that a step appends."""

        def __init__(self, scratch: Scratch, most: int, is_sliding: bool) -> None:
            super().__init__()
            self._scratch, self._most, self.is_sliding = scratch, most, is_sliding
            self._length = 0
            self._stored: list[ScratchTensor] = []

        def update(
            self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
        ) -> tuple[torch.Tensor, ...]:
            new = [states.permute(2, 0, 1, 3) for states in (keys, values)]
            if not self._stored:
                self._stored = [self._scratch.reserve((self._most, *x.shape[1:]), x.dtype) for x in new]
                self.is_initialized = True
            if (needed := self._length + keys.shape[2]) > self._most:  # some models add several positions a token
                self._grow(2 * needed)
            for stored, states in zip(self._stored, new, strict=True):
                stored.write(states, self._length * states[0].numel())
            self._length += keys.shape[2]
            return self._read(0, keys.device), self._read(1, keys.device)

        def get_seq_length(self) -> int:
            return self._length

        def _grow(self, most: int) -> None:
            larger = [self._scratch.reserve((most, *old.shape[1:]), old.dtype) for old in self._stored]
            for old, new in zip(self._stored, larger, strict=True):
                new.write(old.decode(0, old.numel // self._most * self._length))
            self._stored, self._most = larger, most

        def _read(self, number: int, device: torch.device) -> torch.Tensor:
            stored = self._stored[number]
            states = decode_to(stored, 0, stored.numel // self._most * self._length, device)
            return states.view(self._length, *stored.shape[1:]).permute(1, 2, 0, 3)

    return ScratchLayer


class EightBitLayout(Layout):
    """A weight as int8, with a scale for each row."""

    def __init__(self, weight: Weight) -> None:
        values, self._columns = weight.values, weight.values.shape[-1]
        super().__init__(values.dtype, tuple(values.shape), values.device)
        rows = self.numel // self._columns
        self._levels = torch.empty((rows, self._columns), dtype=torch.int8, device=self.device)
        self._scales = torch.empty((rows, 1), dtype=self.dtype, device=self.device)
        for first, last in windows(0, rows, max(_WINDOW // self._columns, 1)):
            part = values.store.read(first * self._columns, last * self._columns).view(-1, self._columns).float()
            self._scales[first:last] = part.abs().amax(1, keepdim=True) / 127
            self._levels[first:last] = (part / self._scales[first:last]).nan_to_num_(0).round_().clamp_(-127, 127)

    @property
    def nbytes(self) -> int:
        return self._levels.nbytes + self._scales.nbytes

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        rows, skipped = slice(start // self._columns, -(-stop // self._columns)), start % self._columns

        def decode(out: torch.Tensor) -> None:
            values = self._levels[rows] * self._scales[rows]
            out.view(-1)[: stop - start] = values.view(-1)[skipped : skipped + stop - start]

        return decode


def values_for_writing(weights: Sequence[Weight]) -> dict[Weight, torch.Tensor]:
    """Give the weights that would be sent to a GPU 8-bit copies there, for as long as there is room.

    Each token reads every weight, and sending them all each time would take longer than the rest of calibration. A
    text that is drawn at random is as good from 8 bits.
    """
    room = free_memory(weights[0].values.device) - _RESERVE
    values: dict[Weight, torch.Tensor] = {weight: weight.values for weight in weights}
    for weight in weights:
        is_sent = weight.slots[0].tensor.is_cpu and weight.is_wanted and weight.shape.is_roundable
        if is_sent and weight.values.numel() <= room:
            copy = EightBitLayout(weight)
            values[weight], room = nn.adopt(Source(copy)), room - copy.nbytes
    return values


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
