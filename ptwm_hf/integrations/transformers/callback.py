"""`PtwmCallback`, the two methods of Trainer that write a checkpoint for it, and the bases of its differences.

No event of a callback comes before every save. Converting afterwards would write each checkpoint twice, and too late
for the push and the rotation. So the callback only marks a Trainer, whose own methods then write compressed.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_callback import TrainerCallback

from ptwm_hf.api import files, packed_state
from ptwm_hf.checkpoint import discovery, disk, in_place, names, staging
from ptwm_hf.checkpoint.conversion import Target
from ptwm_hf.checkpoint.safeguard import Dependents, Safeguard
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.config import PtwmConfig
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.writer import Compression, write_compressed
from ptwm_hf.errors import printable
from ptwm_hf.hub import bases
from ptwm_hf.integrations.patches import CALLBACK, SAVING, require
from ptwm_hf.integrations.state import COMPRESS, SHARD_WRITER, temporarily_set
from ptwm_hf.save_settings import recipe_of, saves_compressed

if TYPE_CHECKING:
    from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

    from ptwm_hf.integrations.state import ShardWriter

_WARN_ABOVE = 1 << 20  # bytes of a .pt file that is left plain
_STATE_WORDS = ("optim", "model")  # in the names of what DeepSpeed, FSDP, XLA and SageMaker write
_MAX_CHECKPOINTS_COUNTED = 4  # in `Anchors`' estimate of its saving; with more, a new anchor would come too late
_MAX_SAVES_SKIPPED = 8  # between two tries of a new anchor


class PtwmCallback(TrainerCallback):
    """Makes Trainer write compressed checkpoints, with the optimizer's state. Resuming is exact.

    `trainer.save_model()` then writes a transformers model compressed and whole, and an adapter or another module
    plain. While the optimizer is saved, up to 1 GB of compressed state is held in memory, and the rest in a file.

    Args:
        config: Its `method` serves the checkpoints and `trainer.save_model`; any `base_model`, the checkpoints.
        differences: Store each checkpoint's weights as their difference from an *anchor*: an earlier, whole checkpoint
            that is hard-linked into the run's `_ptwm-anchors` folder for as long as it is needed. A checkpoint becomes
            the new anchor once its difference passes 1/2 of the anchor's size (`save_total_limit=2`), 2/3 (3) or 3/4.
    """

    def __init__(self, config: PtwmConfig | None = None, differences: bool = False) -> None:
        if not isinstance(config, PtwmConfig | None) or not isinstance(differences, bool):
            raise TypeError("config must be a PtwmConfig or None, and differences True or False")
        if config and config.lossy:
            raise ValueError("training cannot resume exactly from a lossy checkpoint; round the final model instead")
        if config and config.base_model and differences:
            raise ValueError("differences=True chooses its own bases, so it cannot be combined with base_model")
        require("transformers", CALLBACK, SAVING)
        self.config, self.differences = config, differences
        self._recipe = recipe_of(config or PtwmConfig())
        self._base = bases.absolute_if_local(config.base_model) if config and config.base_model else None
        self._anchors: Anchors | None = None
        self._resumed_at = 0  # the step
        self._said: set[str] = set()  # the topics of the warnings so far
        self._checkpoint: Path | None = None  # the one that is being saved
        self._has_packed = False  # whether its optimizer's state was compressed

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        require("transformers", CALLBACK, SAVING)
        self._anchors, self._resumed_at = None, state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Remove the anchors that are no longer needed, and warn of files that were left plain."""
        checkpoint = self._checkpoint or Path(args.output_dir, f"checkpoint-{state.global_step}")
        if self._anchors:
            self._anchors.remove_unused()  # now that Trainer has deleted its old checkpoints
        if args.should_save and checkpoint.is_dir() and (plain := self._files_left_plain(checkpoint)):
            self._warn_once("plain", f"leaves files plain whose layout it does not handle, such as {plain[0]}")
        self._checkpoint, self._has_packed = None, False

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._anchors:
            self._anchors.remove_unused(is_final=True)

    @contextlib.contextmanager
    def _saving_checkpoint(self, args: TrainingArguments, folder: Path) -> Iterator[None]:
        """Compress the weights that the block saves into a checkpoint's `folder`."""
        self._checkpoint = folder
        anchors = self._anchors_of(args, folder.parent)
        anchor = anchors.current() if anchors else None
        config = PtwmConfig(self._recipe.method, base_model=str(anchor) if anchor else self._base)
        with temporarily_set(COMPRESS, config), temporarily_set(SHARD_WRITER, self._file_writer(folder, anchor)):
            yield
        if anchors and folder.is_dir():
            anchors.after_save(folder)
            if anchors.is_backing_off:
                self._warn_once("large", "saves whole checkpoints while the weights change too much for differences")

    def _saving_final_model(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        """Compress the model that the block saves. Its own settings count only if this callback has no options."""
        uses_own_settings = saves_compressed(model) and not self.config and not self.differences
        return temporarily_set(COMPRESS, None if uses_own_settings else PtwmConfig(self._recipe.method))

    @contextlib.contextmanager
    def _saving_optimizer(self, optimizer: torch.optim.Optimizer, folder: Path) -> Iterator[None]:
        """Have `optimizer.state_dict()` give a state that `torch.save` compresses.

        The method is shadowed, because a hook would run before a subclass has reworked the state.
        """
        state_dict, earlier_shadow = optimizer.state_dict, vars(optimizer).get("state_dict")
        with packed_state.packing(self._recipe.method, folder) as packer:
            vars(optimizer)["state_dict"] = lambda *args, **kwargs: packer.pack(state_dict(*args, **kwargs))
            try:
                yield
            finally:
                del vars(optimizer)["state_dict"]
                if earlier_shadow is not None:
                    vars(optimizer)["state_dict"] = earlier_shadow
        self._has_packed = True

    def _anchors_of(self, args: TrainingArguments, run: Path) -> Anchors | None:
        """Return the anchors of the run, or None if its checkpoints are saved whole."""
        if not self.differences or not args.should_save:
            return None
        if obstacle := _obstacle_to_differences(args):
            self._warn_once("whole", f"saves whole checkpoints, not differences: {obstacle}")
            return None
        if self._anchors is None or self._anchors.run != run:
            resumed_from = run / f"checkpoint-{self._resumed_at}" if self._resumed_at else None
            self._anchors = Anchors(run, self._recipe, args.save_total_limit, resumed_from)
        return self._anchors

    def _file_writer(self, folder: Path, anchor: Path | None) -> ShardWriter:
        """Make the writer for models that save without transformers' `save_pretrained`: adapters and plain modules."""
        opener = bases.opener()
        base = bases.ChosenBase(str(anchor), opener, folder) if anchor else None

        def write(
            tensors: dict[str, torch.Tensor], filename: str | os.PathLike[str], metadata: dict[str, str] | None
        ) -> bool:
            path = Path(os.path.abspath(filename))
            if not path.is_relative_to(folder) or path.suffix != names.SUFFIX:
                return False
            family = names.family(path.relative_to(folder).as_posix())
            how = Compression(self._recipe, opener.engine, base(family) if base else None)
            safeguard = Safeguard(opener, bases=base.sets if base else (), entries=[path.name])
            with staging.replacing(path, safeguard) as draft:
                write_compressed(draft, files.items_of(tensors), metadata, how, lambda size: None)
            return True

        return write

    def _files_left_plain(self, checkpoint: Path) -> list[Path]:
        """List the checkpoint's files of weights or state that were not compressed."""

        def is_plain(name: str) -> bool:
            if name == packed_state.OPTIMIZER:
                return not self._has_packed
            if name.endswith(names.SUFFIX):
                return not is_marked(checkpoint / name)
            is_state = any(word in name for word in _STATE_WORDS) and name.endswith((".pt", ".bin", ".distcp"))
            return is_state or (name.endswith(".pt") and os.path.getsize(checkpoint / name) > _WARN_ABOVE)

        return [checkpoint / name for name in Folder(checkpoint).names() if is_plain(name)]

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(printable(f"PtwmCallback {message}"), stacklevel=2)


def _obstacle_to_differences(args: TrainingArguments) -> str | None:
    """Say why this run's checkpoints cannot be differences. None if they can."""
    if args.push_to_hub:
        return "push_to_hub copies a checkpoint to where its anchor is not"
    if args.save_on_each_node and args.world_size > 1:
        return "save_on_each_node has several processes write one run"
    if args.save_total_limit == 1 and not args.load_best_model_at_end:
        return "with save_total_limit=1 an anchor would only add to the disk"
    return None


# The handlers. A Trainer without the callback is unaffected.


def save_model(original: Callable[..., None], trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
    """Save a checkpoint's weights, or the final model, compressed."""
    callback = _callback_of(trainer)
    if not callback:
        return original(trainer, *args, **kwargs)
    arguments = dict(zip(("output_dir", "_internal_call"), args, strict=False)) | kwargs
    run = Path(os.path.abspath(trainer.args.output_dir))
    folder = Path(os.path.abspath(arguments.get("output_dir") or run))
    has_checkpoint_name = folder.name == f"checkpoint-{trainer.state.global_step}"
    if has_checkpoint_name and (arguments.get("_internal_call") or folder.parent == run):
        with callback._saving_checkpoint(trainer.args, folder):
            return original(trainer, *args, **kwargs)
    with callback._saving_final_model(trainer.model):
        return original(trainer, *args, **kwargs)


def save_optimizer(original: Callable[..., None], trainer: Trainer, output_dir: str, *args: Any, **kwargs: Any) -> None:
    """Save the optimizer's state compressed, where Trainer writes it with a plain `torch.save`."""
    callback = _callback_of(trainer)
    if not (callback and _uses_torch_save(trainer) and trainer.args.should_save and os.path.isdir(output_dir)):
        return original(trainer, output_dir, *args, **kwargs)
    with callback._saving_optimizer(trainer.optimizer, Path(output_dir)):
        return original(trainer, output_dir, *args, **kwargs)


def _callback_of(trainer: Trainer) -> PtwmCallback | None:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return next((callback for callback in callbacks if isinstance(callback, PtwmCallback)), None)


def _uses_torch_save(trainer: Trainer) -> bool:
    """Tell whether training runs in one process or with DDP. Anything else gathers or shards the optimizer's state."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return False
    return trainer.accelerator.distributed_type.value.startswith(("NO", "MULTI_"))


class Anchors:
    """The bases that a run's checkpoints store their differences from.

    An anchor is the weights of a checkpoint that was saved whole, under a second name where Trainer's rotation does not
    reach. It is never a difference itself, so no chain of bases is longer than one.
    """

    def __init__(self, run: Path, recipe: Recipe, save_total_limit: int | None, resumed_from: Path | None) -> None:
        self.run, self._recipe = run, recipe
        self._folder = run / names.ANCHORS
        count = min(max(save_total_limit or _MAX_CHECKPOINTS_COUNTED, 2), _MAX_CHECKPOINTS_COUNTED)
        # Past this share of the anchor's size, it and `count` differences take more than `count` whole checkpoints.
        self._max_share = 1 - 1 / count
        self._current: Path | None = None
        self._was_useful = True  # whether any difference from the current anchor was small enough
        self._saves_to_skip = 0  # before the next anchor is made
        self._backoff = 1  # what that becomes if the next anchor is of no use either
        self._own_names: set[str] = set()  # of the anchors that this run is known to have used
        if resumed_from:
            for name in _anchors_named_in(Dependents([resumed_from], bases.opener())):
                self._current = self._folder / name
                self._own_names.add(name)

    def current(self) -> Path | None:
        """Return the base for the next checkpoint."""
        if self._current and self._current.is_dir() and _weight_files(self._current):
            return self._current
        return None

    @property
    def is_backing_off(self) -> bool:
        """Whether even the difference from a fresh anchor was too large, so that anchors are made less often."""
        return self._backoff > 1

    def after_save(self, checkpoint: Path) -> None:
        """Keep the current anchor if the checkpoint's difference is small. Otherwise make the checkpoint the anchor."""
        if anchor := self.current():
            if _weight_bytes(checkpoint) <= self._max_share * _weight_bytes(anchor):
                self._was_useful, self._backoff = True, 1
                return
            self._rewrite_whole(checkpoint)
            if not self._was_useful:
                self._saves_to_skip = self._backoff
                self._backoff = min(2 * self._backoff, _MAX_SAVES_SKIPPED)
        self._current, self._was_useful = None, False
        if self._saves_to_skip:
            self._saves_to_skip -= 1
        else:
            self._current = self._make_anchor(checkpoint)

    def remove_unused(self, is_final: bool = False) -> None:
        """Remove the anchors that nothing in the run's folder needs, under any name. When in doubt, they stay."""
        if not self._folder.is_dir():
            return
        if is_final:
            self._current = None
        dependents = Dependents([self.run], bases.opener())
        if dependents.unread:
            return
        # A copy of a run may find its bases in the original, and will need its own once that is gone.
        needed_names = _anchors_named_in(dependents)
        if self._current:
            needed_names.add(self._current.name)
        is_shared = self._folder.is_symlink()  # so other runs may keep their anchors there
        for anchor, uses in dependents.of_folders(self._folder.iterdir()).items():
            is_ours = anchor.name in self._own_names or not is_shared
            if is_ours and not uses and anchor.name not in needed_names:
                shutil.rmtree(anchor, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()  # only if it is empty

    def _make_anchor(self, checkpoint: Path) -> Path | None:
        """Link or copy the checkpoint's weights into a new anchor folder, and return that. None if it cannot be one."""
        weights = _weight_files(checkpoint)
        if not weights or any(name.count("/") > 1 for name in weights):  # a save looks no deeper for its base
            return None
        step = checkpoint.name.rpartition("-")[2]
        anchor = self._folder / f"step-{step}-{secrets.token_hex(4)}"
        self._own_names.add(anchor.name)
        for name in weights:
            (anchor / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(checkpoint / name, anchor / name)
            except OSError:  # the mount has no hard links
                disk.copy(checkpoint / name, anchor / name)
            disk.flush(anchor / name)
        for folder in {self.run, self._folder, *((anchor / name).parent for name in weights)}:
            disk.flush(folder)
        return anchor

    def _rewrite_whole(self, checkpoint: Path) -> None:
        """Convert a checkpoint's differences in place, so that it needs no base."""
        for folder in {(checkpoint / name).parent for name in _weight_files(checkpoint)}:
            opener = bases.opener()
            safeguard = Safeguard(opener, originals=discovery.open_folder(folder, opener).models)
            in_place.convert(folder, Target(self._recipe), safeguard, with_config=False, advance=lambda size: None)


def _weight_files(folder: Path) -> list[str]:
    return [name for name in Folder(folder).names() if names.is_weights(name) and names.is_safetensors(name)]


def _weight_bytes(folder: Path) -> int:
    return disk.bytes_on_disk(folder / name for name in _weight_files(folder))


def _anchors_named_in(dependents: Dependents) -> set[str]:
    """Return the names of the anchors that differences record as their base."""
    pattern = re.compile(rf"{names.ANCHORS}[\\/]([^\\/]+)")
    return {name for base in dependents.recorded_bases for name in pattern.findall(base)}
