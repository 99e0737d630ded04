"""Kept pipelines under offloading, LoRAs and torch.compile. Each image is the plain pipeline's, bit for bit."""

import accelerate
import peft
import pytest
import torch
from peft.utils import get_peft_model_state_dict

import ptwm_hf
from ptwm_hf import PtwmConfig
from ptwm_hf.api import is_kept
from tests.support import files
from tests.support.diffusion import PIPELINES, denoiser, image, load, models
from tests.support.tensors import same

KEEP = PtwmConfig(keep_compressed=True)
CPU = torch.device("cpu")


def kept(model):
    return sum(is_kept(weight) for weight in model.parameters())


def in_groups(pipeline, **options):
    pipeline.enable_group_offload(CPU, CPU, **options)


def in_sequence(pipeline):
    """As `enable_sequential_cpu_offload`, which asks for "cpu:0", and so fails on the CPU for plain models too."""
    for model in models(pipeline).values():
        accelerate.cpu_offload(model, CPU, offload_buffers=bool(model._parameters))


OFFLOADS = {
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
    "sequential": in_sequence,
    "blocks": lambda pipeline: in_groups(pipeline, num_blocks_per_group=1),
    "leaves": lambda pipeline: in_groups(pipeline, offload_type="leaf_level"),
}


@pytest.mark.parametrize("how", OFFLOADS)
@pytest.mark.parametrize("name", PIPELINES)
def test_offloading(pipelines, name, how):
    _, small, expected = pipelines(name)
    pipeline = load(small, quantization_config=KEEP)
    held = ptwm_hf.memory_footprint(pipeline)
    OFFLOADS[how](pipeline)
    assert same(image(pipeline), expected) and same(image(pipeline), expected)
    assert 0.9 * held < ptwm_hf.memory_footprint(pipeline) <= 1.01 * held


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd", {"num_blocks_per_group": 1}),
        ("flux", {"offload_type": "leaf_level"}),
        ("wan", {"num_blocks_per_group": 2}),
    ],
)
def test_groups_on_disk(pipelines, tmp_path, name, options):
    _, small, expected = pipelines(name)
    pipeline = load(small, quantization_config=KEEP)
    model, count, held = denoiser(pipeline), kept(denoiser(pipeline)), ptwm_hf.memory_footprint(denoiser(pipeline))
    model.enable_group_offload(CPU, CPU, offload_to_disk_path=str(tmp_path), **options)
    assert same(image(pipeline), expected) and same(image(pipeline), expected)
    assert kept(model) == count and ptwm_hf.memory_footprint(model) < 0.4 * held
    assert any(map(files.is_compressed, tmp_path.iterdir()))


def test_a_device_map_with_disk(pipelines, tmp_path):
    _, small, expected = pipelines("flux")
    pipeline = load(small)
    kind = type(pipeline.transformer)
    places = dict.fromkeys(dict(pipeline.transformer.named_children()), "cpu") | {"transformer_blocks": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path, "torch_dtype": torch.bfloat16}
    pipeline.transformer = kind.from_pretrained(small / "transformer", quantization_config=KEEP, **options)
    assert kept(pipeline.transformer) and same(image(pipeline), expected)


def test_planning_by_max_memory(pipelines, tmp_path):
    plain = load(pipelines("flux")[0]).transformer
    budget = int(0.95 * plain.get_memory_footprint())
    options = {
        "device_map": "auto",
        "max_memory": {"cpu": budget},
        "offload_folder": tmp_path,
        "torch_dtype": plain.dtype,
    }
    folder = pipelines("flux")[1] / "transformer"
    decoded, small = (type(plain).from_pretrained(folder, quantization_config=it, **options) for it in (None, KEEP))
    assert "disk" in decoded.hf_device_map.values() and not any(weight.is_meta for weight in small.parameters())
    assert ptwm_hf.memory_footprint(small) < budget


@pytest.mark.parametrize("name", PIPELINES)
def test_loras(pipelines, tmp_path, name):
    plain, small, expected = pipelines(name)
    trained = denoiser(pipeline := load(plain))
    torch.manual_seed(0)
    trained.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    layers = {f"{'unet' if name == 'sd' else 'transformer'}_lora_layers": get_peft_model_state_dict(trained)}
    type(pipeline).save_lora_weights(tmp_path, **layers)

    def stages(pipeline):
        before = kept(denoiser(pipeline))
        pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
        for step in (int, pipeline.fuse_lora, pipeline.unfuse_lora, pipeline.fuse_lora, pipeline.unload_lora_weights):
            step()
            assert kept(denoiser(pipeline)) == before
            yield image(pipeline)

    pipeline = load(small, quantization_config=KEEP)
    held, wanted = ptwm_hf.memory_footprint(pipeline), list(stages(load(plain)))
    assert not same(wanted[0], expected) and all(map(same, list(stages(pipeline)), wanted))
    assert ptwm_hf.memory_footprint(pipeline) < 1.02 * held


@pytest.mark.parametrize("name", PIPELINES)
def test_compiling_repeated_blocks(pipelines, name):
    results = []
    for source, config in ((0, None), (1, KEEP)):
        torch.compiler.reset()
        pipeline, graphs = load(pipelines(name)[source], quantization_config=config), []

        def backend(graph, inputs, graphs=graphs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        denoiser(pipeline).compile_repeated_blocks(fullgraph=True, backend=backend)
        results.append((image(pipeline), len(graphs)))
    assert same(results[1][0], results[0][0]) and 0 < results[1][1] == results[0][1]
    assert all(map(kept, models(pipeline).values()))


def test_layerwise_casting(pipelines):
    plain, small, _ = pipelines("flux")
    both = load(plain), load(small, quantization_config=KEEP)
    for pipeline in both:
        pipeline.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    assert same(*map(image, both)) and same(*map(image, both))
    assert max(len(w.store.casts) for w in both[1].transformer.parameters() if is_kept(w)) < 4
