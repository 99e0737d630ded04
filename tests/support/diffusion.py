"""Tiny diffusers pipelines, built from configs. They are given token ids or embeddings, so none has a tokenizer."""

import diffusers
import torch
import transformers

PIPELINES = ["sd", "flux", "wan"]
WIDTH = 64
TOKENS = torch.arange(8)[None]


def _clip():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=64, bos_token_id=0, eos_token_id=7, **sizes)
    )


def _t5(family):
    config = getattr(transformers, f"{family}Config")(vocab_size=64, d_model=WIDTH, d_ff=128, num_layers=1, num_heads=2)
    return getattr(transformers, f"{family}EncoderModel")(config)


def _vae(**options):
    return diffusers.AutoencoderKL(block_out_channels=[32], latent_channels=4, sample_size=8, **options)


def flux_transformer():
    return diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=[8, 12, 12],
    )


def _sd():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[32, 64],
        layers_per_block=1,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=WIDTH,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(_vae(), _clip(), None, unet, scheduler, None, None, None, False)


def _flux():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, _vae(shift_factor=0.1), _clip(), None, _t5("T5"), None, flux_transformer())


def _wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 36, "text_dim": WIDTH, "ffn_dim": 128, "num_layers": 2}
    return diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=_t5("UMT5"),
        vae=diffusers.AutoencoderKLWan(8, dim_mult=[1, 1, 1, 2], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(rope_max_seq_len=32, **sizes),
    )


def build(name, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return {"sd": _sd, "flux": _flux, "wan": _wan}[name]().to(dtype)


def load(folder, dtype=torch.bfloat16, **options):
    absent = {name: None for name in diffusers.DiffusionPipeline.load_config(folder) if name.startswith("tokenizer")}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype, **absent, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def models(pipeline):
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def denoiser(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


@torch.no_grad()
def image(pipeline):
    """Two steps, through every component."""
    encoded = pipeline.text_encoder(TOKENS)
    options = {"prompt_embeds": encoded[0], "height": 8, "width": 8}
    if isinstance(pipeline, diffusers.FluxPipeline):
        options |= {"prompt_embeds": pipeline.text_encoder_2(TOKENS)[0], "pooled_prompt_embeds": encoded.pooler_output}
    if isinstance(pipeline, diffusers.WanPipeline):
        options |= {"height": 16, "width": 16, "num_frames": 5}
    generator = torch.Generator().manual_seed(0)
    result = pipeline(num_inference_steps=2, guidance_scale=1.0, generator=generator, output_type="pt", **options)[0]
    assert result.isfinite().all() and result.float().std() > 0
    return result
