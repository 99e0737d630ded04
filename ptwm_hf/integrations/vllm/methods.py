"""vLLM's quantization methods for linear layers, embeddings and heads, and experts."""

from collections.abc import Callable

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.model_executor.utils import set_weight_attrs

from ptwm_hf.errors import PtwmError
from ptwm_hf.integrations.vllm import staging, weights
from ptwm_hf.integrations.vllm.weights import PackedParameter, PackedWeight


class PtwmMethod(QuantizeMethodBase):
    """Creates weights as vLLM's own method does, but staged. The loader packs them."""

    is_ptwm = True
    requires_device_loading = False

    def __init__(self, plain: QuantizeMethodBase, excludes: Callable[[str], bool]) -> None:
        """`excludes` says whether a layer of some name is to stay plain. Not every model tells a layer its name."""
        self._plain, self.excludes = plain, excludes

    def create_weights(self, layer: torch.nn.Module, *args: object, **kwargs: object) -> None:
        self._plain.create_weights(layer, *args, **kwargs)
        staging.stage(layer.get_parameter("weight"), is_embedding=isinstance(self, PtwmEmbeddingMethod))

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Give a layer whose weight has stayed plain back to vLLM's own method."""
        if not _is_packed(layer, "weight"):
            layer.quant_method = self._plain
            self._plain.process_weights_after_loading(layer)

    def apply(
        self, layer: LinearBase | VocabParallelEmbedding, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return weights.linear(x, layer.weight, bias)


@register_weight_loader_v2_supported_method
class PtwmLinearMethod(PtwmMethod, LinearMethodBase):
    def __init__(self, excludes: Callable[[str], bool]) -> None:
        super().__init__(UnquantizedLinearMethod(), excludes)


class PtwmEmbeddingMethod(PtwmMethod):
    def __init__(self, excludes: Callable[[str], bool]) -> None:
        super().__init__(UnquantizedEmbeddingMethod(), excludes)

    def embedding(self, layer: VocabParallelEmbedding, input_: torch.Tensor) -> torch.Tensor:
        return weights.embedding(input_, layer.weight)


class PtwmExpertsMethod(FusedMoEMethodBase):
    """For gated experts without biases, of which each rank has all."""

    is_ptwm = True
    requires_device_loading = False

    @staticmethod
    def excludes(name: str) -> bool:
        return False  # experts always know their name, so the config has decided

    @staticmethod
    def obstacle(layer: RoutedExperts) -> str | None:
        """What these experts use that this method lacks, if anything."""
        moe, ranks = layer.moe_config, layer.moe_config.moe_parallel_config
        swiglu_settings = layer.swiglu_limit, moe.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        obstacles = {
            "expert or data parallelism": ranks.use_ep or max(ranks.dp_size, ranks.pcp_size, ranks.sp_size) > 1,
            "LoRA": moe.is_lora_enabled,
            "biases": moe.has_bias,
            f"the activation {moe.activation.value}": moe.activation.value not in weights.ACTIVATIONS,
            "a clamped or scaled activation": any(each is not None for each in swiglu_settings),
            "router weights on their inputs": layer.apply_router_weight_on_input,
            "a chosen --moe-backend": moe.moe_backend != "auto" or moe.rocm_aiter_fmoe_enabled,
        }
        return next((name for name, is_used in obstacles.items() if is_used), None)

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: object,
    ) -> None:
        inner = intermediate_size_per_partition
        for name, shape in {"w13_weight": (2 * inner, hidden_size), "w2_weight": (hidden_size, inner)}.items():
            weight = torch.nn.Parameter(torch.empty(num_experts, *shape, dtype=params_dtype), requires_grad=False)
            layer.register_parameter(name, weight)
            set_weight_attrs(weight, extra_weight_attrs)
            staging.stage(weight)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if not (_is_packed(layer, "w13_weight") and _is_packed(layer, "w2_weight")):
            raise PtwmError(f"--quantization ptwm cannot pack {layer.layer_name}: the model has replaced its weights")

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """vLLM runs the shared experts itself, since this method does not offer to."""
        handles = layer.w13_weight.handle, layer.w2_weight.handle
        return torch.ops.ptwm_hf_vllm.experts(x, *handles, topk_weights, topk_ids, layer.activation.value)


def _is_packed(layer: torch.nn.Module, name: str) -> bool:
    """Say whether a loaded weight is packed. Raise if it is still staged, since another loader has then loaded it."""
    if staging.is_staged(weight := layer.get_parameter(name)):
        layer_name = getattr(layer, "prefix", "") or type(layer).__name__
        raise PtwmError(
            f"--quantization ptwm needs its own loader, but another has loaded {layer_name}; restart the engine with "
            "--load-format ptwm, and do not reload weights"
        )
    return isinstance(weight, PackedParameter)


def _run_experts(
    x: torch.Tensor,
    gate_up_handle: torch.Tensor,
    down_handle: torch.Tensor,
    shares: torch.Tensor,
    picks: torch.Tensor,
    activation: str,
) -> torch.Tensor:
    gate_up, down = PackedWeight.of(gate_up_handle), PackedWeight.of(down_handle)
    if (out := weights.run_experts(x, gate_up, down, shares, picks, activation)) is not None:
        return out
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return fused_experts(x.contiguous(), gate_up.decoded(), down.decoded(), shares, picks, MoEActivation(activation))


weights.define_operator(
    "experts(Tensor x, Tensor gate_up, Tensor down, Tensor shares, Tensor picks, str activation) -> Tensor",
    _run_experts,
    lambda x, *others: x.new_empty(x.shape),
)
