"""Tiny checkpoints for vLLM, and its real models without an engine."""

import contextlib
import os
import tempfile
import uuid
from unittest import mock

import safetensors.torch
import torch
import transformers as t

import ptwm_hf
from ptwm_hf import PtwmConfig, compress_checkpoint
from tests.support.calibration import byte_tokenizer

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM 0.36 insists on Triton, and only so accepts it without a GPU
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
VOCABULARY = 300  # which vLLM pads
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 256, "initializer_range": 0.08, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZES | {"intermediate_size": 256, "num_key_value_heads": 2}
CONFIGS = {
    "qwen": lambda: t.Qwen2Config(**GROUPED, tie_word_embeddings=True),  # joined projections with biases
    "llama": lambda: t.LlamaConfig(**GROUPED | {"num_key_value_heads": 1}),  # two ranks share its keys
    "gpt2": lambda: t.GPT2Config(**SIZES, activation_function="relu"),  # transposed, and joined in the file
    "neox": lambda: t.GPTNeoXConfig(**SIZES, intermediate_size=256),  # vLLM reorders its rows
    "moe": lambda: t.Qwen2MoeConfig(
        **GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, shared_expert_intermediate_size=128
    ),
}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
NARROW_EXPERTS = EXPERTS | {"moe_intermediate_size": 128}
SHARED_EXPERT = NARROW_EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
# Models whose code in vLLM treats weights in some way of its own.
UNUSUAL = {
    "gemma3": lambda: t.Gemma3TextConfig(**GROUPED, head_dim=32),  # scales its tied embedding
    "phi": lambda: t.PhiConfig(**GROUPED),  # a head with a bias
    "phi3": lambda: t.Phi3Config(**GROUPED, pad_token_id=0),  # joined in the file
    "bloom": lambda: t.BloomConfig(**SIZES),  # reorders rows, and has a plain embedding
    "granite_moe": lambda: t.GraniteMoeConfig(**EXPERTS, num_local_experts=4),  # experts are stacked in the file
    "glm4_moe": lambda: t.Glm4MoeConfig(**SHARED_EXPERT, head_dim=32, routed_scaling_factor=2.5),
    "deepseek": lambda: t.DeepseekV3Config(  # latent attention
        **SHARED_EXPERT | {"num_key_value_heads": 4}, q_lora_rank=64, topk_method="noaux_tc", scoring_func="sigmoid"
    ),
    "gpt_oss": lambda: t.GptOssConfig(**EXPERTS, num_local_experts=4),  # its experts stay plain
    "mamba2": lambda: t.Mamba2Config(**SIZES, num_heads=8, head_dim=32, n_groups=2),  # keeps a view of a convolution
    "qwen3_next": lambda: t.Qwen3NextConfig(  # linear attention
        **NARROW_EXPERTS,
        num_experts=4,
        head_dim=32,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
}
CONFIGS |= UNUSUAL
CONFIGS["bert"] = lambda: t.BertConfig(**SIZES, intermediate_size=256)  # reads the whole file before it loads
_folder = tempfile.TemporaryDirectory()


def checkpoint(name, kind="plain"):
    """The folder of a tiny model that is "plain", "lossless", "fixed_point" or "calibrated"."""
    folder = os.path.join(_folder.name, f"{name}-{kind}")
    if os.path.exists(folder):
        return folder
    if kind == "plain":
        torch.manual_seed(0)
        model = (t.AutoModel if name == "bert" else t.AutoModelForCausalLM).from_config(CONFIGS[name]())
        for key, weight in model.named_parameters():
            if key.endswith("bias"):
                weight.data.normal_(std=0.3)
        model.bfloat16().save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    elif kind == "lossless":
        compress_checkpoint(checkpoint(name), folder, PtwmConfig())
    elif kind == "fixed_point":
        compress_checkpoint(checkpoint(name), folder, PtwmConfig(lossy=kind, lossy_bits=6))
    else:
        data = list(torch.randint(3, VOCABULARY, (2, 4, 32), generator=torch.Generator().manual_seed(0)))
        config = PtwmConfig(lossy="calibrated", lossy_bits=5)
        compress_checkpoint(checkpoint(name), folder, config, data=data)
    return folder


def changed_copy(folder, target, change):
    """A plain copy of a checkpoint, whose tensors `change` has edited."""
    ptwm_hf.decompress_checkpoint(folder, target)
    tensors = ptwm_hf.load_file(target / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, target / "model.safetensors")
    return str(target)


def engine_config(folder, **options):
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(model=str(folder), enforce_eager=True, max_model_len=128, **options).create_engine_config()


@contextlib.contextmanager
def as_rank(config, rank, ranks):
    """Have layers that are made meanwhile take one rank's shards. They cannot communicate."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    # vLLM's worker for the CPU does the same to `empty_cache`.
    with set_current_vllm_config(config), mock.patch("torch.accelerator.empty_cache"):
        if not torch.distributed.is_initialized():
            meeting = f"file://{_folder.name}/meeting-{uuid.uuid4()}"
            parallel_state.init_distributed_environment(1, 0, meeting, local_rank=0, backend="gloo")
        parallel_state.destroy_model_parallel()  # only a model with experts gets a group for them
        parallel_state.initialize_model_parallel(backend="gloo")
        group = parallel_state.get_tp_group()
        group.rank_in_group, group.world_size = rank, ranks
        try:
            yield
        finally:
            group.rank_in_group, group.world_size = 0, 1
