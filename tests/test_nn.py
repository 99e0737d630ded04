"""`compress_model`, `decompress_model` and `memory_footprint` on any module."""

import copy
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM as Auto

import ptwm_hf
from ptwm_hf import PtwmConfig, compress_model, decompress_model, memory_footprint
from ptwm_hf.tensor.view import is_kept
from tests.support.files import is_compressed, run_code
from tests.support.models import ARCHITECTURES, build, needs_a_plain_round_trip, run, same_weights
from tests.support.tensors import same, weights

nn = torch.nn
X = weights(5, 2, 64) * 50
MODULES = {
    "lstm": lambda: nn.LSTM(64, 64, 2),
    "encoder": lambda: nn.TransformerEncoderLayer(64, 4, 128, batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(64, 64)),
    "transposed convolution": lambda: nn.ConvTranspose1d(2, 512, 9),
}


def kept_names(model):
    return {name for name, weight in model.named_parameters() if is_kept(weight)}


@pytest.mark.parametrize("name", MODULES)
def test_torchs_own_modules(name):
    plain = MODULES[name]().bfloat16().eval()
    model = MODULES[name]().bfloat16().eval()
    model.load_state_dict(plain.state_dict())
    assert compress_model(model) is model and memory_footprint(model) < 0.8 * memory_footprint(plain)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert same(model(X)[0], plain(X)[0])
    assert not kept_names(decompress_model(model)) and same(model(X)[0], plain(X)[0])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_models_then_save_compressed(name, tmp_path):
    needs_a_plain_round_trip(name)
    model, plain = compress_model(build(name)), build(name)
    assert same(run(model), run(plain)) and memory_footprint(model) < 0.78 * memory_footprint(plain)
    model.save_pretrained(tmp_path)
    assert is_compressed(tmp_path / "model.safetensors") and same_weights(type(plain).from_pretrained(tmp_path), plain)


def test_shards_are_cut_as_the_plain_models_are(tmp_path):
    for name, model in (("kept", compress_model(build())), ("plain", build())):
        model.save_pretrained(tmp_path / name, max_shard_size="50KB")
    kept, plain = (sorted(path.name for path in (tmp_path / name).iterdir()) for name in ("kept", "plain"))
    assert kept == plain and len(kept) > 5


def test_the_config(tmp_path):
    config = PtwmConfig("rans", keep_compressed=True, fused=True, modules_to_not_convert=["lm_head", "layers.1"])
    model = compress_model(build(), config)
    assert kept_names(model) == {name for name in kept_names(compress_model(build())) if "layers.0" in name}
    assert model.model.layers[0].mlp.up_proj.weight.store.role.fused
    model.save_pretrained(tmp_path)
    assert b'\\"method\\":\\"rans\\"' in (tmp_path / "model.safetensors").read_bytes()
    for wrong in (lambda: compress_model(model, "rans"), lambda: compress_model({}), lambda: memory_footprint("name")):
        with pytest.raises(TypeError):
            wrong()


def test_shared_memory_is_held_once_and_stays_shared():
    whole, plain_twin = weights(200, 96), weights(64, 96, seed=1)
    model = nn.ParameterDict({"whole": whole, "flipped": whole.t(), "part": whole[10:50], "with_buffer": plain_twin})
    model.register_buffer("buffer", plain_twin[:3])
    size = memory_footprint(model)
    assert size == whole.nbytes + plain_twin.nbytes
    assert kept_names(compress_model(model)) == {"whole", "flipped", "part"} and memory_footprint(model) < 0.8 * size
    for value, convert in enumerate([compress_model, decompress_model]):
        convert(model)["part"].data.fill_(value)
        assert (model["flipped"][:, 10:50] == value).all() and same(model["whole"][:10], whole[:10])
    assert not kept_names(model) and memory_footprint(model) == size


def test_optimizers_hooks_and_gradients_carry_on():
    models, calls = [nn.Linear(64, 64).bfloat16()], []
    models.append(copy.deepcopy(models[0]))
    for model, converts in zip(models, [[compress_model, decompress_model], [id, id]], strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model.weight.register_hook(lambda gradient: gradient * 2)
        model.weight.register_post_accumulate_grad_hook(calls.append)
        for convert in [id, *converts]:
            view = model.weight.t()
            convert(model)
            model(X).sum().backward()
            optimizer.step()
    assert same_weights(*models) and len(calls) == 6
    view = models[0].weight.t()
    compress_model(models[0])
    with pytest.raises(ptwm_hf.PtwmError, match="gradients would be lost"):
        view.sum().backward()


def test_adapters_stay_plain_and_merge():
    import peft

    def adapted():
        return peft.get_peft_model(build(), peft.LoraConfig(r=32, target_modules=["q_proj"], init_lora_weights=False))

    for safely in (False, True):
        model = compress_model(adapted())
        assert kept_names(model) and not any("lora" in name for name in kept_names(model))
        model, plain = (each.merge_and_unload(safe_merge=safely) for each in (model, adapted()))
        assert same_weights(model, plain) and memory_footprint(model) < 0.75 * memory_footprint(plain)


def test_scripted_meta_and_lazy_parameters_are_left_alone():
    assert kept_names(compress_model(nn.Sequential(torch.jit.script(nn.Linear(64, 64)), nn.Linear(64, 64)))) == {
        "1.weight"
    }
    model = nn.Sequential(nn.Linear(64, 64, device="meta"), nn.LazyLinear(64))
    assert not kept_names(compress_model(model)) and memory_footprint(model) == 0


@pytest.mark.parametrize("source", [True, False])
def test_load_file(saved, source):
    with torch.device("meta"):
        layer = build().model.layers[0].mlp
    tensors = ptwm_hf.load_file(saved(compress=source) / "model.safetensors", keep_compressed=True)
    prefix, plain = "model.layers.0.mlp.", build().model.layers[0].mlp
    layer.load_state_dict({n.removeprefix(prefix): t for n, t in tensors.items() if prefix in n}, assign=True)
    assert len(kept_names(layer)) == 3 and same(layer(X), plain(X)) and not is_kept(tensors["model.norm.weight"])


def test_a_parameter_of_another_dtype_is_rounded_once(tmp_path):
    from transformers import LlamaForCausalLM

    class Wide(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.wide = nn.Parameter(torch.randn(64, 64, dtype=torch.float32))

    config = build().config
    (plain := Wide(config)).save_pretrained(tmp_path, compress=True)
    model = Wide.from_pretrained(tmp_path, dtype=torch.bfloat16, quantization_config=PtwmConfig(keep_compressed=True))
    assert is_kept(model.wide) and same(model.wide, plain.wide)


def test_a_load_to_the_meta_device(saved):
    options = {"device_map": "meta", "use_kernels": False}  # the kernels package knows no such device
    model = Auto.from_pretrained(saved(), quantization_config=PtwmConfig(keep_compressed=True), **options)
    assert all(weight.is_meta for weight in model.parameters())


def test_a_shape_that_does_not_fit_is_reported(saved):
    with pytest.raises(RuntimeError, match=r"shape|mismatch"):
        Auto.from_pretrained(saved(), intermediate_size=96, quantization_config=PtwmConfig(keep_compressed=True))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_shrinks_with_the_model():
    code = """
        import torch, ptwm_hf
        def status(key):
            return int(dict(line.split(":") for line in open("/proc/self/status"))[key].split()[0]) << 10
        ptwm_hf.compress_model(torch.nn.Linear(256, 256).bfloat16())
        torch.zeros(4 << 20)  # glibc then serves buffers of this size from its heap, as in any real program
        start = status("VmRSS")
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, dtype=torch.bfloat16) for _ in range(150)))
        size = ptwm_hf.memory_footprint(model)
        ptwm_hf.compress_model(model)
        for layer in model:
            layer.weight.data += 0.001
        print((status("VmRSS") - start) / size, (status("VmHWM") - start) / size)
    """
    held, peak = map(float, run_code(code).stdout.split())
    assert held < 0.78 and peak < 1.1


def test_the_footprint_counts_once_a_plain_tensor_that_kept_weights_were_given_views_of():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(3))).bfloat16()
    flat = torch.nn.utils.parameters_to_vector(ptwm_hf.compress_model(model).parameters())
    torch.nn.utils.vector_to_parameters(flat, model.parameters())
    assert ptwm_hf.memory_footprint(model) == flat.nbytes
