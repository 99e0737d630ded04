"""The patch mechanism: beside other patchers, and on releases that have changed what it patches."""

import functools
import inspect
import multiprocessing
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest
import safetensors
import torch
import transformers
import wrapt
from transformers import AutoModelForCausalLM as Auto
from transformers import PreTrainedModel, core_model_loading, modeling_utils

import ptwm_hf
from ptwm_hf import BackendUnavailableError, PtwmConfig
from ptwm_hf.api import kept
from ptwm_hf.integrations import children, mechanism
from tests.support.files import ROOT, is_compressed, run_code
from tests.support.models import build, same_weights

KEEP = {"quantization_config": PtwmConfig(keep_compressed=True)}


@contextmanager
def upstream(owner, name, change):
    """A release in which `owner.name` is `change(original)`."""
    ptwm_hf.uninstall()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, change(inspect.getattr_static(owner, name)))
            ptwm_hf.install()
            yield
            ptwm_hf.uninstall()
    finally:
        ptwm_hf.install()


def with_other_parameters(function):
    def changed(*args, **kwargs):
        return function(*args, **kwargs)

    changed.__signature__ = inspect.signature(lambda first, second, third: None)
    return changed


def keeps(folder):
    return kept.is_compressed(Auto.from_pretrained(folder, **KEEP).lm_head.weight)


def test_uninstall_undoes_every_patch(saved, monkeypatch):
    folder = saved()
    monkeypatch.setattr(children, "ERRANDS", [])
    ptwm_hf.uninstall()
    try:
        assert safetensors.safe_open is modeling_utils.safe_open is safetensors._safetensors_rust.safe_open
        for function in (PreTrainedModel.save_pretrained, multiprocessing.Process.start, safetensors.torch.save_file):
            assert function.__code__.co_filename != mechanism.__file__
        with pytest.raises(BackendUnavailableError, match="install"):
            Auto.from_pretrained(ROOT / "tests/foreign/plain", quantization_config=PtwmConfig())
        with pytest.raises(ValueError, match="import ptwm_hf"):
            Auto.from_pretrained(folder)
    finally:
        monkeypatch.undo()
        ptwm_hf.install()
    wrapper = PreTrainedModel.save_pretrained
    ptwm_hf.install()
    assert PreTrainedModel.save_pretrained is wrapper and Auto.from_pretrained(folder).dtype == torch.bfloat16


def test_every_patch_fits_is_documented_and_leaves_torch_alone():
    page = (ROOT / "docs/patches.md").read_text()
    for patch in mechanism.PATCHES:
        assert (
            patch.problem is None and patch.needed_for and not (patch.module.startswith("torch") and "." in patch.name)
        )
        assert f"{patch.name.rpartition('.')[2]}`" in page


@pytest.mark.parametrize("name", ["get_hf_quantizer", "_get_resolved_checkpoint_files"])
def test_changed_parameters_turn_off_only_compressed_loads(saved, name):
    folders = saved(), saved(compress=False)
    with upstream(modeling_utils, name, with_other_parameters):
        assert same_weights(Auto.from_pretrained(folders[1]), build())
        for folder, config in zip(folders, [None, PtwmConfig()], strict=True):
            with pytest.raises(BackendUnavailableError, match=name):
                Auto.from_pretrained(folder, quantization_config=config)
    assert keeps(folders[0])


def test_a_missing_name_turns_off_only_its_feature(saved, monkeypatch):
    folder = saved()
    with monkeypatch.context() as patch:
        patch.delattr(modeling_utils, "load_state_dict")
        ptwm_hf.install()
        assert same_weights(Auto.from_pretrained(folder), build())
        with pytest.raises(BackendUnavailableError, match=r"\.ptwm files.*load_state_dict .* does not exist"):
            Auto.from_pretrained(ROOT / "tests/foreign/ptwm-native")
    ptwm_hf.install()
    ptwm_hf.integrations.transformers.PTWM_FILES.require()


@pytest.fixture
def library(monkeypatch):
    """A module, and a feature, for patches that are forgotten after the test."""
    monkeypatch.setattr(mechanism, "PATCHES", [])
    monkeypatch.setitem(sys.modules, "library", ModuleType("library"))
    return sys.modules["library"], mechanism.Feature("doubling")


def test_a_new_parameter_is_never_lost(library):
    module, feature = library
    module.count = lambda start, new=0: start + new
    mechanism.patch("library", "count", feature)(lambda original, start: 2 * original(start))
    assert module.count(1, new=7) == 8
    with pytest.raises(BackendUnavailableError, match=r"library\.count"):
        feature.require()


def test_a_module_that_is_half_imported(library):
    module, feature = library
    mechanism.patch("library", "count", feature)(lambda original, start: 2 * original(start))
    module.count = lambda start: start
    feature.require()
    assert module.count(1) == 2


def test_a_patch_for_speed_refuses_nothing(saved):
    folder = saved()
    with upstream(core_model_loading, "spawn_materialize", with_other_parameters):
        assert same_weights(Auto.from_pretrained(folder), build())


def test_a_changed_save_refuses_to_compress_and_still_saves_plain(saved, tmp_path):
    folder = saved()
    with upstream(PreTrainedModel, "save_pretrained", with_other_parameters):
        for model, options in ((Auto.from_pretrained(folder), {}), (build(), {"compress": True})):
            with pytest.raises(BackendUnavailableError, match="save_pretrained"):
                model.save_pretrained(tmp_path, **options)
        build().save_pretrained(tmp_path)
    assert not is_compressed(tmp_path / "model.safetensors")


def test_a_module_that_cannot_be_imported_turns_off_only_its_feature():
    feature = mechanism.Feature("flying")
    mechanism.when_imported("transformers", "ptwm_hf.integrations.wings", feature)
    with pytest.raises(BackendUnavailableError, match=r"flying is unavailable.*wings cannot be imported"):
        feature.require()


@pytest.mark.parametrize("style", ["plain", "wrapt"])
def test_beside_another_wrapper_of_from_pretrained(saved, style):
    folder, calls, ours = saved(), [], vars(PreTrainedModel)["from_pretrained"]

    def theirs(wrapped, instance, args, kwargs):
        calls.append(1)
        return wrapped(*args, **kwargs)

    try:
        if style == "wrapt":
            wrapt.wrap_function_wrapper(PreTrainedModel, "from_pretrained", theirs)
        else:
            PreTrainedModel.from_pretrained = classmethod(lambda cls, *a, **k: theirs(ours.__get__(None, cls), 0, a, k))
        ptwm_hf.uninstall()
        with pytest.raises(ValueError, match="import ptwm_hf"):
            Auto.from_pretrained(folder)
        ptwm_hf.install()
        assert keeps(folder) and len(calls) == 2
    finally:
        PreTrainedModel.from_pretrained = ours  # as they undo their patch
    assert keeps(folder) and len(calls) == 2


def test_install_restores_a_patch_that_was_overwritten(saved):
    folder = saved()
    ptwm_hf.uninstall()
    stock = vars(PreTrainedModel)["from_pretrained"]
    ptwm_hf.install()
    PreTrainedModel.from_pretrained = stock
    try:
        with pytest.raises(BackendUnavailableError, match=r"ptwm_hf.install\(\)"):
            keeps(ROOT / "tests/foreign/plain")
    finally:
        ptwm_hf.install()
    assert keeps(folder)


def test_beside_another_wrapper_of_safe_open(saved):
    folder = saved()
    with upstream(safetensors, "safe_open", lambda stock: functools.wraps(stock)(lambda *a, **k: stock(*a, **k))):
        for module in (safetensors, transformers.modeling_utils):  # the second holds the name from before
            file = module.safe_open(folder / "model.safetensors", "pt")
            assert file.get_slice("model.embed_tokens.weight").get_dtype() == "BF16"


def test_importing_is_cheap():
    code = "import sys, ptwm_hf, safetensors, multiprocessing; print({'torch', 'numpy'} & set(sys.modules))"
    assert run_code(code).stdout.strip() == "set()"
