"""`PtwmCallback`, and the two methods of Trainer that write a checkpoint for it.

No event of a callback comes before every save. Converting afterwards would write each checkpoint twice, and too late
for the push and the rotation. So the callback only marks a Trainer, whose own methods then write compressed.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ptwm_hf.api import files, packed_state
from ptwm_hf.api.kept import saves_compressed
from ptwm_hf.api.settings import recipe_of
from ptwm_hf.checkpoint import names, staging
from ptwm_hf.checkpoint.safeguard import Safeguard
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.config import PtwmConfig
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.writer import Compression, write_compressed
from ptwm_hf.errors import printable
from ptwm_hf.hub import bases
from ptwm_hf.integrations.mechanism import Feature, patch
from ptwm_hf.integrations.state import COMPRESS, SHARD_WRITER
from ptwm_hf.integrations.transformers import SAVING, TRAINER
from ptwm_hf.integrations.transformers.anchors import Anchors

TRAINING = Feature("PtwmCallback", SAVING)
_WORTH_A_WORD = 1 << 20  # bytes of a file that is left plain
_OTHER_LAYOUTS = ("optim", "model")  # in the names of what DeepSpeed, FSDP, XLA and SageMaker write


class PtwmCallback(TrainerCallback):
    """Makes Trainer write compressed checkpoints, with the optimizer's state. Resuming is exact.

    Args:
        config: Its `method` serves the checkpoints and `trainer.save_model`; any `base_model`, the checkpoints.
        differences: Store each checkpoint's weights as their difference from an earlier one's, which the
            callback keeps in the run's folder for as long as it is needed.
    """

    def __init__(self, config: PtwmConfig | None = None, differences: bool = False) -> None:
        if not isinstance(config, PtwmConfig | None) or not isinstance(differences, bool):
            raise TypeError("config must be a PtwmConfig or None, and differences True or False")
        if config and config.lossy:
            raise ValueError("training cannot resume exactly from a lossy checkpoint; round the final model instead")
        if config and config.base_model and differences:
            raise ValueError("differences=True chooses its own bases, so it cannot be combined with base_model")
        TRAINING.require()
        self.config, self.differences = config, differences
        self._recipe = recipe_of(config or PtwmConfig())
        self._base = bases.settle(config.base_model) if config and config.base_model else None
        self._anchors: Anchors | None = None
        self._resumed_at, self._said = 0, set[str]()
        self._checkpoint: Path | None = None
        self._has_packed = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        TRAINING.require()
        self._anchors, self._resumed_at = None, state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        checkpoint = self._checkpoint or Path(args.output_dir, f"checkpoint-{state.global_step}")
        if self._anchors:
            self._anchors.remove_unused()  # now that Trainer has deleted its old checkpoints
        if args.should_save and checkpoint.is_dir() and (plain := self._left_plain(checkpoint)):
            self._say_once("plain", f"leaves files plain whose layout it does not handle, such as {plain[0]}")
        self._checkpoint, self._has_packed = None, False

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._anchors:
            self._anchors.remove_unused(is_final=True)

    @contextlib.contextmanager
    def _saving_checkpoint(self, args: TrainingArguments, folder: Path) -> Iterator[None]:
        self._checkpoint, anchors = folder, self._anchors_of(args, folder.parent)
        anchor = anchors.current() if anchors else None
        base = str(anchor) if anchor else self._base
        tokens = (
            COMPRESS.set(PtwmConfig(self._recipe.method, base_model=base)),
            SHARD_WRITER.set(self._file_writer(folder, anchor)),
        )
        try:
            yield
        finally:
            COMPRESS.reset(tokens[0])
            SHARD_WRITER.reset(tokens[1])
        if anchors and folder.is_dir():
            anchors.note(folder)
            if anchors.is_in_vain:
                self._say_once("vain", "saves whole checkpoints while the weights change too much for differences")

    @contextlib.contextmanager
    def _saving_final(self, model: torch.nn.Module) -> Iterator[None]:
        is_own = saves_compressed(model) and not self.config and not self.differences
        token = COMPRESS.set(None if is_own else PtwmConfig(self._recipe.method))
        try:
            yield
        finally:
            COMPRESS.reset(token)

    @contextlib.contextmanager
    def _packing(self, optimizer: torch.optim.Optimizer, folder: Path) -> Iterator[None]:
        """Shadows the method, since a hook would run before a subclass has reworked the state."""
        state_dict, own = optimizer.state_dict, dict(vars(optimizer))
        with packed_state.packing(self._recipe.method, folder) as packer:
            vars(optimizer)["state_dict"] = lambda *args, **kwargs: packer.pack(state_dict(*args, **kwargs))
            try:
                yield
            finally:
                del vars(optimizer)["state_dict"]
                vars(optimizer).update({key: own[key] for key in own.keys() & {"state_dict"}})
        self._has_packed = True

    def _anchors_of(self, args: TrainingArguments, run: Path) -> Anchors | None:
        if not self.differences or not args.should_save:
            return None
        obstacles = {
            "push_to_hub copies a checkpoint to where its anchor is not": args.push_to_hub,
            "save_on_each_node has several processes write one run": args.save_on_each_node and args.world_size > 1,
            "with save_total_limit=1 an anchor would only add to the disk": (
                args.save_total_limit == 1 and not args.load_best_model_at_end
            ),
        }
        for obstacle in filter(obstacles.get, obstacles):
            self._say_once("whole", f"saves whole checkpoints, not differences: {obstacle}")
            return None
        if self._anchors is None or self._anchors.run != run:
            resumed = run / f"checkpoint-{self._resumed_at}" if self._resumed_at else None
            self._anchors = Anchors(run, self._recipe, args.save_total_limit, resumed)
        return self._anchors

    def _file_writer(self, folder: Path, anchor: Path | None) -> Callable[..., bool]:
        """For models that write safetensors without transformers' `save_pretrained`: adapters and plain modules."""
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

    def _left_plain(self, checkpoint: Path) -> list[Path]:
        def is_plain(name: str) -> bool:
            if name == packed_state.OPTIMIZER:
                return not self._has_packed
            if name.endswith(names.SUFFIX):
                return not is_marked(checkpoint / name)
            is_state = any(word in name for word in _OTHER_LAYOUTS) and name.endswith((".pt", ".bin", ".distcp"))
            return is_state or (name.endswith(".pt") and os.path.getsize(checkpoint / name) > _WORTH_A_WORD)

        return [checkpoint / name for name in Folder(checkpoint).names() if is_plain(name)]

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(printable(f"PtwmCallback {message}"), stacklevel=2)


def _callback_of(trainer: Trainer) -> PtwmCallback | None:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return next((callback for callback in callbacks if isinstance(callback, PtwmCallback)), None)


@patch(TRAINER, "Trainer.save_model", TRAINING, uses=("output_dir", "_internal_call"))
def save_model(original: Callable[..., None], trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
    if not (callback := _callback_of(trainer)):
        return original(trainer, *args, **kwargs)
    given = dict(zip(("output_dir", "_internal_call"), args, strict=False)) | kwargs
    folder = Path(os.path.abspath(given.get("output_dir") or trainer.args.output_dir))
    is_checkpoint = folder.name == f"checkpoint-{trainer.state.global_step}" and (
        given.get("_internal_call") or folder.parent == Path(os.path.abspath(trainer.args.output_dir))
    )
    with callback._saving_checkpoint(trainer.args, folder) if is_checkpoint else callback._saving_final(trainer.model):
        return original(trainer, *args, **kwargs)


@patch(TRAINER, "Trainer._save_optimizer_and_scheduler", TRAINING)
def save_optimizer(original: Callable[..., None], trainer: Trainer, output_dir: str, *args: Any, **kwargs: Any) -> None:
    callback = _callback_of(trainer)
    # Anything else gathers or shards the state, and writes it in its own way.
    is_plain_torch = trainer.accelerator.distributed_type.value.startswith(("NO", "MULTI_")) and not (
        trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    )
    if not (callback and is_plain_torch and trainer.args.should_save and os.path.isdir(output_dir)):
        return original(trainer, output_dir, *args, **kwargs)
    with callback._packing(trainer.optimizer, Path(output_dir)):
        return original(trainer, output_dir, *args, **kwargs)
