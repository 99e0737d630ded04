"""The quantization config and the model loader that vLLM knows as "ptwm", and the options that they refuse.

vLLM imports this in each of its processes, so layouts and kernels are imported only once a model needs them.
"""

from __future__ import annotations

import copy
import glob
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
import vllm
from packaging.version import Version
from vllm.config import LoadConfig, ModelConfig, VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ptwm_hf.checkpoint import guard
from ptwm_hf.container.marks import is_marked
from ptwm_hf.errors import PtwmError, UnsupportedFormatError, printable

if TYPE_CHECKING:
    from ptwm_hf.codec.levels import Levels
    from ptwm_hf.integrations.vllm.staging import Packer

    Tensors = Iterator[tuple[str, torch.Tensor]]

NAME = "ptwm"
_OLDEST = "0.32"
_THROUGH_THE_HOST = ("auto", "hf", "safetensors", "mistral", "pt", "npcache")  # load formats that our loader stands for
_BYPASSING_SAFETENSORS = {"fastsafetensors", "instanttensor", "modelexpress", "ipc_cache"}
_BYPASSING_SAFETENSORS |= {"runai_streamer", "runai_streamer_sharded"}
# vLLM reads the weights of these layers itself: routers, convolutions, classifiers and latent attention.
_READ_DIRECTLY = {"gate", "router", "shared_expert_gate", "conv1d", "score", "classifier", "kv_b_proj"}

logger = init_logger(f"vllm.{NAME}")


@register_quantization_config(NAME)
class PtwmQuantizationConfig(QuantizationConfig):
    def __init__(self, modules_to_not_convert: list[str] | None = None) -> None:
        super().__init__()
        self.excluded = modules_to_not_convert or []
        if not isinstance(self.excluded, list) or not all(isinstance(name, str) for name in self.excluded):
            raise TypeError("modules_to_not_convert must be a list of module names")
        self.unused_names = set(self.excluded)  # which no layer has had so far

    @classmethod
    def from_config(cls, config: dict[str, list[str]]) -> PtwmQuantizationConfig:
        if unknown := sorted(config.keys() - {"quant_method", "modules_to_not_convert"}):
            raise PtwmError(f"--quantization ptwm takes modules_to_not_convert, and not {printable(unknown)}")
        return cls(config.get("modules_to_not_convert"))

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        from ptwm_hf.integrations.vllm import methods

        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if self._excludes(prefix) else methods.PtwmLinearMethod(self._excludes)
        if isinstance(layer, VocabParallelEmbedding):
            is_plain = _reads_embeddings(get_current_vllm_config()) or self._excludes(prefix)
            return None if is_plain else methods.PtwmEmbeddingMethod(self._excludes)
        if isinstance(layer, RoutedExperts) and not self._excludes(prefix):
            if not (obstacle := methods.PtwmExpertsMethod.obstacle(layer)):
                return methods.PtwmExpertsMethod(layer.moe_config)
            logger.warning_once("ptwm leaves the experts plain, because they use %s.", obstacle)
        return None

    def _excludes(self, prefix: str) -> bool:
        """Whether a layer stays plain. A user may name it, a module above it, or a projection that is joined in it."""
        parent, _, own = prefix.rpartition(".")
        if own in _READ_DIRECTLY:
            return True
        paths = [f".{parent}.{part}." for part in (own, *self.packed_modules_mapping.get(own, ()))]
        names = {name for name in self.excluded for path in paths if f".{name}." in path}
        self.unused_names -= names
        return bool(names)


def _reads_embeddings(config: VllmConfig) -> bool:
    """Whether vLLM itself will read the weights of the embedding or the head."""
    model = config.model_config
    return bool(config.speculative_config) or model.runner_type != "generate" or model.head_dtype != model.dtype


@register_model_loader(NAME)
class PtwmModelLoader(DefaultModelLoader):
    """vLLM's default loader, reading one tensor at a time. It packs the weights that `--quantization ptwm` staged."""

    enable_weights_track: bool | None

    def __init__(self, load_config: LoadConfig) -> None:
        config = copy.copy(load_config)
        options = config.model_loader_extra_config = dict(config.model_loader_extra_config)
        config.load_format = options.pop("load_format", "auto")
        # These two decode whole shards ahead of their use, and "eager" does not tell where a file's base model is.
        options.pop("enable_multithread_load", None)
        if config.safetensors_load_strategy == "eager":
            config.safetensors_load_strategy = "lazy"
        super().__init__(config)
        self._packer: Packer | None = None
        self._files: list[str] = []

    def load_model(self, vllm_config: VllmConfig, *args: object, **kwargs: object) -> torch.nn.Module:
        model = super().load_model(vllm_config, *args, **kwargs)
        if isinstance(config := vllm_config.quant_config, PtwmQuantizationConfig) and config.unused_names:
            names = printable(sorted(config.unused_names))
            logger.warning("ptwm ignores %s in modules_to_not_convert: it would pack no such layer here.", names)
        return model

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        if model_config.quantization != NAME and not _has_our_layers(model):
            return super().load_weights(model, model_config)
        from ptwm_hf.integrations.vllm import staging

        _refuse_reload(model)
        if self.enable_weights_track is None:
            self.enable_weights_track = True  # vLLM looks for missing weights only in a model that is not quantized
        self._packer = packer = staging.Packer(model, _is_packing)
        try:
            with packer:
                super().load_weights(model, model_config)
        finally:
            self._packer = None
        packer.finish()
        _report(packer, model)

    def track_weights_loading(self, model: torch.nn.Module, loaded_weights: set[str] | None, **options: bool) -> None:
        if _has_our_layers(model):
            options = {}  # the checkpoint has the parameters of a plain model
        super().track_weights_loading(model, loaded_weights, **options)

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> Tensors:
        """A reload starts here, before it has changed the model."""
        _refuse_reload(model)
        return super().get_all_weights(model_config, model)

    def _prepare_weights(self, *args: object, **kwargs: object) -> tuple[object, ...]:
        found = super()._prepare_weights(*args, **kwargs)
        self._files = found[1]
        return found

    def _get_weights_iterator(self, source: DefaultModelLoader.Source) -> Tensors:
        tensors = super()._get_weights_iterator(source)
        return self._packer.watch(tensors, _levels_in(self._files, source.prefix)) if self._packer else tensors


def _is_our_layer(module: torch.nn.Module) -> bool:
    return hasattr(getattr(module, "quant_method", None), "is_ptwm")


def _is_packing(name: str, module: torch.nn.Module) -> bool:
    return _is_our_layer(module) and not module.quant_method.excludes(name)  # type: ignore[union-attr, operator]


def _has_our_layers(model: torch.nn.Module) -> bool:
    return any(map(_is_our_layer, model.modules()))


def _refuse_reload(model: torch.nn.Module) -> None:
    if _has_our_layers(model):
        from ptwm_hf.integrations.vllm.weights import PackedParameter

        for weight in model.parameters():
            if isinstance(weight, PackedParameter):
                weight.refuse_loading()


def _levels_in(files: list[str], prefix: str) -> Callable[[str], Levels | None]:
    from ptwm_hf.api.files import open_shard

    shards = [open_shard(file) for file in files if is_marked(file)]
    lossy = [shard for shard in shards if shard.manifest and shard.manifest.recipe.lossy]
    homes = {prefix + name: shard for shard in lossy for name in shard.specs}
    return lambda name: homes[name].open(name.removeprefix(prefix)).levels() if name in homes else None


def _report(packer: Packer, model: torch.nn.Module) -> None:
    size = sum(weight.layout.nbytes for weight in packer.packed)
    plain = sum(weight.layout.numel * weight.dtype.itemsize for weight in packer.packed)
    rest = sum(weight.nbytes for weight in model.parameters())  # a packed parameter has no bytes of its own
    figures = len(packer.packed), size / 1e6, plain / 1e6, rest / 1e6
    log = logger.info if packer.packed else logger.warning
    log("ptwm holds %d weights in %.1f MB, for %.1f MB plain. Another %.1f MB stay plain.", *figures)
    if names := packer.without_levels:
        logger.warning(
            "ptwm holds %d calibrated weights, such as %s, at their lossless size: the model changes them as it "
            "loads, or joins them with weights that have no levels. Their values are the checkpoint's.",
            len(names),
            printable(names[0]),
        )


def choose_loader(config: VllmConfig) -> None:
    """Have our loader read a model that is compressed or to be packed, and refuse the options that cannot work."""
    model, load = config.model_config, config.load_config
    is_packed = model.quantization == NAME
    if is_packed:
        _refuse_options(config)
    drafts = [config.speculative_config.draft_model_config] if config.speculative_config else []
    compressed = next((each for each in (model, *drafts) if each and _is_compressed(each)), None)
    if compressed and load.load_format in _BYPASSING_SAFETENSORS:
        raise UnsupportedFormatError(
            f"{compressed.model}: it is compressed with ptwm, and vLLM's loader {load.load_format} would take its "
            "compressed bytes for weights; use --load-format safetensors on a folder or Hub id, or convert it with "
            "`ptwm-hf decompress`"
        )
    if (is_packed or compressed) and load.load_format in _THROUGH_THE_HOST:
        config.load_config = ours = copy.copy(load)
        ours.load_format = NAME
        ours.model_loader_extra_config = load.model_loader_extra_config | {"load_format": load.load_format}


def _refuse_options(config: VllmConfig) -> None:
    if Version(vllm.__version__).release < Version(_OLDEST).release:
        raise PtwmError(f"--quantization ptwm needs vLLM {_OLDEST} or newer, not {vllm.__version__}")
    load_format = config.load_config.load_format
    refused = {
        f"--load-format {load_format}": load_format not in (NAME, *_THROUGH_THE_HOST),
        "--quantization-config": config.model_config.quantization_config,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--weight-transfer-config": config.weight_transfer_config,
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size,
        "--enable-elastic-ep": config.parallel_config.enable_elastic_ep,
        "VLLM_BATCH_INVARIANT": vllm.envs.VLLM_BATCH_INVARIANT,
    }
    if names := [name for name, is_set in refused.items() if is_set]:
        raise PtwmError(f"--quantization ptwm does not work with {' or '.join(names)}; leave one of them out")


def _is_compressed(model: ModelConfig) -> bool:
    """By the guard in its config, or in a folder, by its files."""
    files = glob.glob(os.path.join(glob.escape(model.model), "*.safetensors"))
    return guard.is_guard(getattr(model.hf_config, guard.KEY, None)) or any(map(is_marked, files))
