"""Calibration needs the model that a checkpoint describes, where every other conversion needs only its tensors."""

import contextlib
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptwm_hf.api import texts
from ptwm_hf.api.quantization import Data, quantize_model
from ptwm_hf.checkpoint import discovery, names
from ptwm_hf.checkpoint.tree import Folder
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.config import PtwmConfig
from ptwm_hf.errors import PtwmError, printable
from ptwm_hf.hub import bases, card

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_model(folder: Path, label: str, config: PtwmConfig) -> "PreTrainedModel":
    """As the class that its config names, in its own dtype. No code of the checkpoint's is run."""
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
    model, report = kind.from_pretrained(folder, dtype="auto", quantization_config=config, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise PtwmError(f"{label}: it lacks weights that {name} needs, such as {missing[0]!r}")
    return model


@contextlib.contextmanager
def calibrated_copy(
    source: Path,
    files: list[str],
    models: list[WeightSet],
    label: str,
    recipe: Recipe,
    base_model: str | None,
    data: Data,
    excluded: Collection[str] | None,
) -> Iterator[Path]:
    """A temporary folder like `source`, with its model rounded."""
    model = load_model(source, label, PtwmConfig(base_model=base_model))
    if data is None and not texts.writes_text(model):
        raise PtwmError(
            f"{label}: {type(model).__name__} is not a causal language model, so it cannot write its own "
            "calibration data; pass --calibration-text, or data= in Python"
        )
    quantize_model(model, recipe.lossy_bits, data, PtwmConfig(recipe.method, modules_to_not_convert=excluded))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tree, held, prefix = Folder(folder), set(model.state_dict()), f"{model.base_model_prefix}."
        del model
        rounded = discovery.open_all(tree, tree.names(), bases.opener()).models
        _warn_of_changes(label, models, rounded, held, prefix)
        for name in files:
            if not (names.is_weights(name) and names.family(name) == "model") and name != names.CONFIG:
                (target := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, target)
        if (readme := Path(folder, "README.md")).exists():  # or it would pass for the plain model's
            shards = {name: shard for weights in rounded for name, shard in weights.shards.items()}
            text = card.updated(readme.read_text("utf-8", "replace"), "path/to/this/folder", shards, [], None)
            readme.write_text(text, "utf-8")
        yield Path(folder)


def _warn_of_changes(label: str, old: list[WeightSet], new: list[WeightSet], held: set[str], prefix: str) -> None:
    """What is saved is the model that transformers made of the checkpoint, whose state has the names `held`."""

    def dtypes(models: list[WeightSet]) -> dict[str, str]:
        shards = (shard for one in models if names.family(one.entry) == "model" for shard in one.shards.values())
        return {name.removeprefix(prefix): spec.element.name for shard in shards for name, spec in shard.specs.items()}

    before, after = dtypes(old), dtypes(new)
    changes = {
        "are left out, as the model does not load them": before.keys()
        - after.keys()
        - {n.removeprefix(prefix) for n in held},
        "have the dtype that the model loads them in": {
            n for n in before.keys() & after.keys() if before[n] != after[n]
        },
    }
    for what, changed in changes.items():
        if changed:
            warnings.warn(printable(f"{label}: {len(changed)} tensors, such as {min(changed)!r}, {what}"), stacklevel=2)
