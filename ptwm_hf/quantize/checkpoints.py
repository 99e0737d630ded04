"""Calibrates a checkpoint. That needs the model that it describes, where other conversions need only its tensors.

No code of the checkpoint's is run.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from ptwm_hf import nn, progress
from ptwm_hf.checkpoint import discovery, guard, names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import WeightSet, compressed_index
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.config import PtwmConfig
from ptwm_hf.container import manifest
from ptwm_hf.container.shard import Shard, fits_in_bits, real_bits
from ptwm_hf.container.writer import Compression, Item, stored_item, write_compressed
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.hub import bases, publishing
from ptwm_hf.layouts.base import Decoder, Layout
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.source import Source
from ptwm_hf.quantize import running
from ptwm_hf.quantize.data import pick_evenly
from ptwm_hf.quantize.model import Request, round_model, warn_of_second_rounding
from ptwm_hf.quantize.scratch import Scratch
from ptwm_hf.quantize.size import item_of
from ptwm_hf.save_settings import as_saved
from ptwm_hf.tensor.view import is_kept

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_LARGEST_SHARD = "50GB"  # of plain tensors, as in transformers
_COMPARED_ROWS = 16  # of each matrix that is read back
_WINDOW = 1 << 24  # elements copied at a time


@contextlib.contextmanager
def calibrated_copy(
    source: Folder, file_names: list[str], models: list[WeightSet], label: str, request: Request, destination: Path
) -> Iterator[Path]:
    """Make a temporary folder like `source`, with its model rounded. It and all scratch lie beside `destination`."""
    weights, beside = main_weights(source, models, label), _room_beside(destination)
    if any(shard.manifest and shard.manifest.recipe.lossy for shard in weights.shards.values()):
        warn_of_second_rounding()
    with Scratch(beside) as scratch:
        model, unused = _load_streamed(source.path, label, weights, models, scratch)
        if request.data is None and not running.is_causal_lm(model):
            raise PtwmError(
                f"{label}: {type(model).__name__} is not a causal language model, so it cannot write its own "
                "calibration data; pass --calibration-text, or data= in Python"
            )
        carried = {name: stored_item(weights.homes[name], name, request.recipe) for name in unused}
        if carried:
            progress.report(
                f"Kept exact, as the model does not load them: {len(carried)} tensor(s), such as {unused[0]!r}"
            )
        rounded = round_model(model, replace(request, carried=carried), scratch)
        for weight, values in rounded.values().items():
            parameter = torch.nn.Parameter(values)
            for slot in weight.slots:
                slot.table[slot.key] = parameter

        with tempfile.TemporaryDirectory(prefix=".ptwm-calibrated-", dir=beside) as temporary:
            folder, items = Path(temporary), carried | _items_to_save(model, scratch)
            _write_weights(folder, items, rounded.recipe, model.num_parameters())
            _write_config(source.path, folder, model, items)
            written = discovery.open_all(Folder(folder), Folder(folder).names(), bases.opener()).models
            _check_size(label, written[0], request.recipe.lossy_bits, model.num_parameters())
            _check_reload(folder, label, written[0], model, beside)
            _warn_of_dtypes(label, weights, items, f"{model.base_model_prefix}.")
            replaced = {names.CONFIG, *weights.files}
            for name in file_names:
                is_rival = names.is_weights(name) and names.family(name) == "model"
                if name not in replaced and not is_rival:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source.path / name, folder / name)
            if (readme := folder / "README.md").exists():  # or it would pass for the plain model's
                shards = written[0].shards
                text = publishing.updated_card(
                    readme.read_text("utf-8", "replace"), "path/to/this/folder", shards, [], None
                )
                readme.write_text(text, "utf-8")
            yield folder


def main_weights(source: Folder, models: list[WeightSet], label: str) -> WeightSet:
    """Find the weights that transformers loads from the folder."""
    entries = {weights.entry: weights for weights in models}
    wanted = [discovery.named_by_config(source), *names.entries_of("model")]
    if not (entry := next((entry for entry in wanted if entry in entries), None)):
        raise PtwmError(f"{label}: this runs the model, so it needs the folder of a transformers model")
    return entries[entry]


def _room_beside(destination: Path) -> Path:
    """Find a folder on the destination's disk: its parent, unless it is a mount point or that is read-only."""
    destination = destination.resolve()
    parent = next(folder for folder in destination.parents if folder.is_dir())
    is_apart = destination.is_dir() and (os.path.ismount(destination) or not os.access(parent, os.W_OK))
    return destination if is_apart else parent


def _items_to_save(model: "PreTrainedModel", scratch: Scratch) -> dict[str, Item]:
    """List what `save_pretrained` would write. That converts all weights at once, and this a layer at a time."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    layers: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in remove_tied_weights_from_state_dict(model.state_dict(), model).items():
        numbered = re.match(r".*?\.\d+\.", name)
        layers.setdefault(numbered[0] if numbered else "", {})[name] = tensor
    saved: dict[str, torch.Tensor] = {}
    for state in layers.values():
        saved |= {name: _in_scratch(tensor, scratch) for name, tensor in as_saved(model, state).items()}
    return {name: item_of(tensor) for name, tensor in saved.items()}


def _write_weights(folder: Path, items: dict[str, Item], recipe: Recipe, parameters: int) -> None:
    split = split_state_dict_into_shards_factory(
        items,
        get_storage_size=lambda item: item.spec.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_LARGEST_SHARD,
    )
    index_name, checksums = "model.safetensors.index.json" if split.is_sharded else None, {}
    # The count is the model's own, which leaves out what was carried over.
    metadata = {"format": "pt"} | ({} if index_name else {manifest.PARAMETERS: str(parameters)})
    with progress.stage("Saving", sum(item.spec.size for item in items.values())) as advance:
        for file, tensors in split.filename_to_tensors.items():
            how = Compression(recipe, Engine.default(), index=index_name)
            own = {name: items[name] for name in tensors}
            checksums[file] = write_compressed(folder / file, own, metadata, how, advance)
    if index_name:
        plain = {
            "metadata": {manifest.PARAMETERS: parameters, **split.metadata},
            "weight_map": split.tensor_to_filename,
        }
        (folder / index_name).write_bytes(compressed_index(json.dumps(plain, indent=2).encode(), checksums, parameters))


def _write_config(source: Path, folder: Path, model: "PreTrainedModel", items: Mapping[str, Item]) -> None:
    """Write the source's own config, byte for byte, unless it would load other weights or another dtype."""
    text = guard.remove((source / names.CONFIG).read_bytes())
    fields = json.loads(text)
    changed = {key: value for key, value in fields.items() if key != guard.KEY}  # which names the old weights
    floats = {item.spec.element.name for item in items.values() if item.spec.element.mantissa}
    if len(floats) > 1 and not (fields.get("dtype") or fields.get("torch_dtype")):  # the first tensor's would count
        changed["dtype"] = str(model.config.dtype).removeprefix("torch.")
    (folder / names.CONFIG).write_bytes(text if changed == fields else json.dumps(changed, indent=2).encode())


def _check_size(label: str, written: WeightSet, bits: float, parameters: int) -> None:
    if not fits_in_bits(bits, [shard.source.size for shard in written.shards.values()], parameters):
        raise PtwmError(
            f"{label}: transformers rearranges some of its weights as it saves them, so that it would take "
            f"{real_bits(written.shards.values()):.2f} bits a parameter, not {bits:g}; nothing was written"
        )


def _check_reload(folder: Path, label: str, written: WeightSet, model: "PreTrainedModel", beside: Path) -> None:
    """Load what was written, and compare it with the model: its vectors whole, and its matrices by a few rows each.

    A class whose tensors transformers converts as it loads them could fail to convert them back.
    """

    def sample(tensor: torch.Tensor) -> torch.Tensor:
        if nn.is_matrix(tensor):
            rows = tensor.reshape(-1, tensor.shape[-1])
            tensor = torch.stack([nn.plain(rows[n]) for n in pick_evenly(range(len(rows)), _COMPARED_ROWS)])
        return nn.plain(tensor).reshape(-1).view(torch.uint8)

    with Scratch(beside) as scratch:
        reloaded = _load_streamed(folder, label, written, [], scratch, is_read_often=False)[0].state_dict()
        for name, tensor in model.state_dict().items():
            if not torch.equal(sample(tensor), sample(reloaded[name])):
                raise PtwmError(f"{label}: tensor {name!r} would not load as it was rounded, so nothing was written")


def _warn_of_dtypes(label: str, old: WeightSet, new: Mapping[str, Item], prefix: str) -> None:
    before = {name.removeprefix(prefix): shard.specs[name].element for name, shard in old.homes.items()}
    changed = [
        name
        for name, item in new.items()
        if before.get(name.removeprefix(prefix), item.spec.element) != item.spec.element
    ]
    if changed:
        message = (
            f"{label}: {len(changed)} tensors, such as {min(changed)!r}, have the dtype that the model loads them in"
        )
        warnings.warn(printable(message), stacklevel=2)


# Loading


def _describe(folder: Path, label: str) -> "tuple[type[PreTrainedModel], PreTrainedConfig]":
    """Find the class that the checkpoint's config names, and that config."""
    import transformers

    if not (folder / names.CONFIG).is_file():
        raise PtwmError(f"{label}: this needs a transformers model to run, in a folder with its {names.CONFIG}")
    described = transformers.PreTrainedConfig.get_config_dict(str(folder))[0]
    name = next(iter(described.get("architectures") or ()), None)
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise PtwmError(f"{label}: transformers has no model class {str(name)[:100]!r}; load it yourself, in Python")
    if described.get("quantization_config"):
        raise PtwmError(f"{label}: it is quantized by another library; start from the plain model")
    return kind, kind.config_class.from_pretrained(str(folder))


def load_kept(folder: Path, label: str, base_model: str | None) -> "PreTrainedModel":
    """Load the model, with its weights compressed in memory."""
    config = PtwmConfig(keep_compressed=True, base_model=base_model)
    return _load(_describe(folder, label)[0], folder, label, dtype="auto", quantization_config=config)


def _load_streamed(
    folder: Path,
    label: str,
    weights: WeightSet,
    others: Sequence[WeightSet],
    scratch: Scratch,
    is_read_often: bool = True,
) -> "tuple[PreTrainedModel, list[str]]":
    """Load the model, with its matrices left in their files; and name the tensors that it does not load.

    What transformers converts as it loads goes to `scratch`, and so does what is slow to read and `is_read_often`.
    The class may take further tensors from the folder's `others`.
    """
    kind, config = _describe(folder, label)
    homes = dict(weights.homes)
    for extra in others:
        homes |= extra.homes if extra.entry in getattr(config, "extra_files", ()) else {}
    state = {name: _Unread(homes[name], name, scratch if is_read_often else None) for name in homes}
    dtype = config.dtype or _first_float_dtype(weights.homes)
    with _converted_weights_in(scratch):
        model = _load(kind, None, label, config=config, state_dict=state, dtype=dtype, quantization_config=PtwmConfig())
    model.name_or_path = str(folder)  # where its tokenizer is
    return model, [name for name in sorted(weights.homes) if not state[name].was_asked_for]


def _in_scratch(tensor: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """Make the tensor contiguous. If it is a matrix whose values take memory, they move to `scratch`."""
    is_on_disk = is_kept(tensor) and not any(part.nbytes for part in parts_of(tensor.store.source))
    if not nn.is_matrix(tensor) or (is_on_disk and tensor.is_contiguous()):
        return tensor.contiguous()
    return nn.adopt(Source(scratch.put(tensor)))


def _load(kind: "type[PreTrainedModel]", folder: Path | None, label: str, **options: object) -> "PreTrainedModel":
    import transformers

    # Not the class's own method, which may need more files, and may not expect `output_loading_info`.
    load = transformers.PreTrainedModel.from_pretrained.__func__
    model, report = load(kind, folder, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise PtwmError(f"{label}: it lacks weights that {kind.__name__} needs, such as {missing[0]!r}")
    return model


def _first_float_dtype(homes: Mapping[str, Shard]) -> torch.dtype:
    """Find the dtype that transformers takes if the config names none."""
    in_order = sorted(homes, key=lambda name: (homes[name].source.name, name))
    specs = (homes[name].specs[name] for name in in_order)
    dtypes = (dtype_of(spec.element) for spec in specs if not spec.is_opaque)
    return next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), torch.float32)


class _InShard(Layout):
    """A tensor in a file. It is opened for each read, since an open one holds some of its pages."""

    nbytes = 0

    def __init__(self, shard: Shard, name: str) -> None:
        super().__init__(dtype_of(shard.specs[name].element), shard.specs[name].shape, CPU)
        self._shard, self._name = shard, name

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        return lambda out: self._shard.open(self._name).read_into(start, stop, out)


class _Unread:
    """What transformers' loader takes for a slice of a safetensors file."""

    was_asked_for = False

    def __init__(self, shard: Shard, name: str, scratch: Scratch | None) -> None:
        self._shard, self._name, self._scratch = shard, name, scratch

    def __getitem__(self, everything: object) -> torch.Tensor:
        self.was_asked_for = True
        stored = self._shard.open(self._name)
        spec = stored.spec
        if len(spec.shape) < 2 or not spec.size or spec.is_opaque or not dtype_of(spec.element).is_floating_point:
            return stored.tensor()
        layout: Layout = _InShard(self._shard, self._name)
        if self._scratch and not self._is_quick():
            layout = copy = self._scratch.reserve(spec.shape, layout.dtype)
            for start, stop in windows(0, copy.numel, _WINDOW):
                stored.read_into(start, stop, part := torch.empty(stop - start, dtype=copy.dtype, device=CPU))
                copy.write(part, start)
        tensor = nn.adopt(Source(layout))
        tensor.store.is_checkpoint_part = True  # so that experts are stacked where they lie
        return tensor

    def _is_quick(self) -> bool:
        """Whether any part of the tensor can be read hundreds of times, at about the speed of a copy."""
        if not (record := self._shard.manifest):
            return self._shard.format == "safetensors"
        return record.recipe.method == "huffman" and not (record.recipe.lossy or record.base)


@contextmanager
def _converted_weights_in(scratch: Scratch) -> Iterator[None]:
    """Move each matrix that the loader has made in memory to `scratch`, as soon as its module gets it."""
    loader = threading.get_ident()

    def move(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> torch.Tensor | None:
        if threading.get_ident() != loader or not getattr(parameter, "_is_hf_initialized", False):
            return None
        if parameter.is_meta or (moved := _in_scratch(parameter, scratch)) is parameter:
            return None
        moved = torch.nn.Parameter(moved, parameter.requires_grad)
        vars(moved)["_is_hf_initialized"] = True
        return moved

    with torch.nn.modules.module.register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield
