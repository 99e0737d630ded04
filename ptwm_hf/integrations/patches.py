"""The table of all patches, and the functions that install, check and undo them. docs/patches.md says why each exists.

Handlers are named, not imported, so this module is cheap: a worker process that reads no weights never imports torch
for our sake. To add a patch, write its handler, and add a row here and to that page.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook

from ptwm_hf.errors import BackendUnavailableError
from ptwm_hf.integrations import children
from ptwm_hf.integrations.mechanism import Patch, import_problem, unavailable
from ptwm_hf.integrations.state import COMPRESS

# The features that a patch can be needed for, as errors name them. A patch that has none is optional.
LOADING = "loading compressed checkpoints"
PTWM_FILES = "loading .ptwm files"
KEEPING = "keep_compressed"
PIPELINES = "PtwmConfig for a pipeline"
SAVING = "saving compressed checkpoints"
CALLBACK = "PtwmCallback"


def _asks_to_compress(model: object, /, *args: object, **kwargs: object) -> bool:
    """Tell from the arguments of a save or push whether it would write compressed files."""
    from ptwm_hf.save_settings import saves_compressed

    return bool(kwargs.get("compress", COMPRESS.get() or saves_compressed(model)))


# A method that gains `compress=` must never swallow that argument and write plain files.
_save_patch = partial(
    Patch, needed_for=SAVING, uses=("save_directory", "push_to_hub"), refuses_call_if=_asks_to_compress
)
_push_patch = partial(Patch, uses=("repo_id",), refuses_call_if=_asks_to_compress)

# A row has the library's module, its function, and our handler, whose module is named from this package. So
# "safetensors:load" is `load` in integrations/safetensors.py. Then comes any feature that needs the patch.
_SAFETENSORS = [
    Patch("safetensors", "safe_open", "safetensors:safe_open", LOADING, everywhere=True),
    Patch("safetensors", "deserialize", "safetensors:deserialize", LOADING, everywhere=True),
    Patch("safetensors.torch", "load", "safetensors:load", LOADING, everywhere=True),
    Patch("safetensors.torch", "save_file", "safetensors:save_file", SAVING, everywhere=True),
    Patch("safetensors.torch", "save", "safetensors:save", everywhere=True),
]

_CONFIG = "transformers.configuration_utils"
_MODELING = "transformers.modeling_utils"
_TRAINER = "transformers.trainer"
_after_trainer = partial(Patch, after=_TRAINER)  # for other modules, which need a patch only once Trainer is imported
_UPLOAD_OPTIONS = ("folder_path", "ignore_patterns", "delete_patterns")

_TRANSFORMERS = [
    Patch("transformers.models.auto.configuration_auto", "AutoConfig.from_pretrained", "configs:read_auto_config"),
    Patch(_CONFIG, "PreTrainedConfig.to_json_file", "configs:write_config"),
    Patch(_CONFIG, "PreTrainedConfig._upload_modified_files", "configs:upload_config", uses=("files_timestamps",)),
    # Loading
    Patch(_MODELING, "PreTrainedModel.from_pretrained", "transformers.loading:from_pretrained", LOADING),
    Patch(_MODELING, "get_hf_quantizer", "transformers.loading:get_hf_quantizer", LOADING),
    Patch(
        _MODELING,
        "_get_resolved_checkpoint_files",
        "transformers.loading:resolve_files",
        LOADING,
        uses=("pretrained_model_name_or_path",),
    ),
    Patch(_MODELING, "load_state_dict", "transformers.loading:load_state_dict", PTWM_FILES),
    Patch(
        "transformers.core_model_loading",
        "spawn_materialize",
        "transformers.loading:spawn_materialize",
        after=_MODELING,
    ),
    Patch(_MODELING, "PreTrainedModel.get_memory_footprint", "loading:memory_footprint"),
    # Saving
    _save_patch(_MODELING, "PreTrainedModel.save_pretrained", "transformers.saving:save_pretrained"),
    _push_patch(_MODELING, "PreTrainedModel.push_to_hub", "transformers.saving:push_to_hub"),
    Patch(
        _MODELING,
        "PreTrainedModel._upload_modified_files",
        "transformers.saving:upload_plain",
        uses=("files_timestamps",),
    ),
    # PtwmCallback
    Patch(
        _TRAINER,
        "Trainer.save_model",
        "transformers.callback:save_model",
        CALLBACK,
        uses=("output_dir", "_internal_call"),
    ),
    Patch(_TRAINER, "Trainer._save_optimizer_and_scheduler", "transformers.callback:save_optimizer", CALLBACK),
    # Trainer's checkpoints
    Patch(_TRAINER, "Trainer._load_from_checkpoint", "transformers.trainer:resume"),
    Patch(_TRAINER, "Trainer._load_best_model", "transformers.trainer:load_best_model"),
    _after_trainer(
        "transformers.trainer_utils", "sort_checkpoints", "transformers.trainer:sort_checkpoints", everywhere=True
    ),
    _after_trainer(
        "transformers.trainer_pt_utils",
        "remove_dummy_checkpoint",
        "transformers.trainer:remove_weights",
        everywhere=True,
    ),
    # Trainer's pushes
    Patch(_TRAINER, "Trainer._save_checkpoint", "transformers.trainer:save_checkpoint"),
    Patch(_TRAINER, "Trainer._push_from_checkpoint", "transformers.trainer:push_checkpoint"),
    Patch(_TRAINER, "Trainer.push_to_hub", "transformers.trainer:push_to_hub"),
    Patch(_TRAINER, "Trainer._finish_current_push", "transformers.trainer:before_last_upload"),
    _after_trainer(
        "huggingface_hub.hf_api", "HfApi.upload_folder", "transformers.trainer:upload_folder", uses=_UPLOAD_OPTIONS
    ),
    # What early releases of transformers 5 have in place of `sort_checkpoints` and `HfApi.upload_folder`
    Patch(_TRAINER, "Trainer._sorted_checkpoints", "transformers.trainer:sort_checkpoints"),
    Patch(_TRAINER, "upload_folder", "transformers.trainer:upload_folder", uses=_UPLOAD_OPTIONS),
]

_CONFIG_MIXIN = "diffusers.configuration_utils"
_MODELS = "diffusers.models.modeling_utils"
_PIPELINES = "diffusers.pipelines.pipeline_utils"
_MODULAR = "diffusers.modular_pipelines.modular_pipeline"
_GROUPS = "diffusers.hooks.group_offloading"

_DIFFUSERS = [
    Patch(_CONFIG_MIXIN, "ConfigMixin._dict_from_json_file", "configs:read_diffusers_config", LOADING),
    Patch(_CONFIG_MIXIN, "ConfigMixin.to_json_file", "configs:write_config"),
    # Loading
    Patch(_MODELS, "ModelMixin.from_pretrained", "diffusers.loading:from_pretrained", LOADING),
    Patch(_MODELS, "_get_checkpoint_shard_files", "diffusers.loading:find_shards", LOADING),
    Patch(
        "diffusers.models.model_loading_utils",
        "load_state_dict",
        "diffusers.loading:load_state_dict",
        LOADING,
        everywhere=True,
        after=_MODELS,
    ),
    Patch(
        "diffusers.loaders.single_file_model",
        "FromOriginalModelMixin.from_single_file",
        "diffusers.loading:model_from_single_file",
    ),
    Patch(_MODELS, "ModelMixin.get_memory_footprint", "loading:memory_footprint"),
    # Saving
    _save_patch(_MODELS, "ModelMixin.save_pretrained", "diffusers.saving:save_pretrained"),
    _push_patch(_MODELS, "ModelMixin.push_to_hub", "diffusers.saving:push_to_hub"),
    Patch("diffusers.utils.hub_utils", "PushToHubMixin._upload_folder", "diffusers.saving:upload_plain", after=_MODELS),
    # Pipelines
    Patch(_PIPELINES, "DiffusionPipeline.from_pretrained", "diffusers.pipelines:from_pretrained", PIPELINES),
    Patch(
        "diffusers.loaders.single_file", "FromSingleFileMixin.from_single_file", "diffusers.pipelines:from_single_file"
    ),
    _save_patch(
        _PIPELINES, "DiffusionPipeline.save_pretrained", "diffusers.pipelines:save_pretrained", needed_for=None
    ),
    _push_patch(_PIPELINES, "DiffusionPipeline.push_to_hub", "diffusers.pipelines:push_to_hub"),
    Patch(_MODULAR, "ModularPipeline.load_components", "diffusers.pipelines:load_components"),
    Patch(
        _MODULAR,
        "ModularPipeline.save_pretrained",
        "diffusers.pipelines:save_modular",
        refuses_call_if=_asks_to_compress,
    ),
    # Offloading
    Patch(_MODELS, "_determine_device_map", "diffusers.offloading:determine_device_map"),
    Patch(_GROUPS, "ModuleGroup._offload_to_disk", "diffusers.offloading:offload_group"),
    Patch(_GROUPS, "ModuleGroup._onload_from_disk", "diffusers.offloading:onload_group"),
]

_VLLM = [
    Patch("vllm.config.vllm", "VllmConfig.try_verify_and_update_config", "vllm:update_config"),
    Patch("vllm.triton_utils.dispatcher", "register_kernels", "vllm:register_kernels"),
    Patch("vllm.transformers_utils.utils", "parse_safetensors_file_metadata", "vllm:local_header", everywhere=True),
    Patch("huggingface_hub.hf_api", "HfApi.parse_safetensors_file_metadata", "vllm:remote_header", after="vllm"),
]

PATCHES = {
    "safetensors": _SAFETENSORS,
    "transformers": _TRANSFORMERS,
    "diffusers": _DIFFUSERS,
    "vllm": _VLLM,
    "torch": [Patch("torch.jit._recursive", "create_script_module", "torch:create_script_module")],
    "multiprocessing": [
        Patch("multiprocessing.process", "BaseProcess.start", "children:start", stays_while=children.has_initializers),
        # The copy of multiprocessing that datasets uses
        Patch("multiprocess.process", "BaseProcess.start", "children:start", stays_while=children.has_initializers),
    ],
}


class Registration(NamedTuple):
    """A module of ours that registers something through a library's own extension point, as it is imported."""

    after: str  # the library's module
    module: str  # ours
    needed_for: str | None = None


REGISTRATIONS = {
    "transformers": Registration("transformers.quantizers.auto", f"{__package__}.transformers.quantizer", KEEPING),
    "diffusers": Registration("diffusers.quantizers", f"{__package__}.diffusers.pipelines", PIPELINES),
    "torch": Registration("torch", f"{__package__}.torch"),
}

_is_installed = False


def install() -> None:
    """Apply every patch, here and in later child processes. `import ptwm_hf` has done so."""
    children.add_initializer(install)
    _switch(True)


def uninstall() -> None:
    """Undo every patch. The package's own functions, such as `load_file`, keep working."""
    children.remove_initializer(install)
    _switch(False)


def multi_process_patcher(patch_func: Callable[..., Any]) -> None:
    """Run `patch_func()` in this process and in every later child, once each, however often it is given.

    A forked child inherits the effect. Other children get the function by pickle, so it has to be
    defined at the top level of a module.
    """
    if not callable(patch_func):
        raise TypeError(f"patch_func must be callable, not {type(patch_func).__name__}")
    if children.add_initializer(patch_func, multi_process_patcher):
        try:
            patch_func()
        except BaseException:
            children.remove_initializer(patch_func)
            raise
    _switch(_is_installed)  # passing it on takes a patch, even after uninstall()


def require(library: str, *purposes: str) -> None:
    """Raise unless every patch of `library`, and of safetensors, that is needed for one of `purposes` fits.

    Call it only once the user has asked for such a thing, so that plain use of a changed library never fails.
    """
    if not _is_installed:
        raise BackendUnavailableError("the ptwm hook is uninstalled; call ptwm_hf.install()")
    problems = []
    for patch in (*_SAFETENSORS, *PATCHES[library]):
        if patch.needed_for in purposes:
            import_failure = import_problem(patch.after or patch.module) or import_problem(patch.module)
            patch.retry_if_missing()
            problems.append(import_failure or patch.problem())
    registration = REGISTRATIONS.get(library)
    if registration and registration.needed_for in purposes:
        problems.append(import_problem(registration.module))
    if any(problems):
        raise unavailable(f"{purposes[0]} with {library}", [problem for problem in problems if problem])


def _all_patches() -> list[Patch]:
    return [patch for patches in PATCHES.values() for patch in patches]


def _switch(is_installed: bool) -> None:
    """Apply or undo every patch."""
    global _is_installed
    _is_installed = is_installed
    for patch in _all_patches():
        patch.switch(is_installed)


def _wait_for_module(patch: Patch, _: ModuleType) -> None:
    """Have the patch applied once its own module is imported. Its `after` module has just been."""
    register_post_import_hook(partial(_attach, patch), patch.module)


def _attach(patch: Patch, module: ModuleType) -> None:
    """Patch a module that has just been imported, and look again for names that were missing."""
    patch.attach(module)
    for other in _all_patches():
        other.retry_if_missing()


def _register(registration: Registration, _: ModuleType) -> None:
    import_problem(registration.module)  # `require` reports an error


for _patch in _all_patches():
    register_post_import_hook(partial(_wait_for_module, _patch), _patch.after or _patch.module.partition(".")[0])
for _registration in REGISTRATIONS.values():
    register_post_import_hook(partial(_register, _registration), _registration.after)
