"""The patch mechanism: beside other patchers, and on releases that have changed what it patches."""

import functools
import importlib.util
import inspect
import multiprocessing
import re
import sys
from contextlib import contextmanager
from pathlib import Path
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
from ptwm_hf.integrations import children, mechanism, patches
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
    model = Auto.from_pretrained(folder, **KEEP)
    return ptwm_hf.memory_footprint(model) < 0.9 * sum(weight.nbytes for weight in model.parameters())


def test_uninstall_undoes_every_patch(saved, monkeypatch):
    folder = saved()
    monkeypatch.setattr(children, "INITIALIZERS", [])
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


def test_every_patch_fits():
    """Each release of transformers has one function of each of these pairs."""
    pairs = [{"sort_checkpoints", "Trainer._sorted_checkpoints"}, {"upload_folder", "HfApi.upload_folder"}]
    problems = {}
    for library in patches.PATCHES.keys() - {"vllm"}:
        for patch in patches.PATCHES[library]:
            if importlib.util.find_spec(patch.module.partition(".")[0]):
                assert not any(map(mechanism.import_problem, [patch.after or patch.module, patch.module]))
                problems[patch.name] = problems.get(patch.name) or patch.problem()
    for pair in pairs:
        assert None in [problems.pop(name) for name in pair]
    assert len(problems) > 35 and set(problems.values()) == {None}


def test_the_manual_lists_exactly_the_table():
    page = (ROOT / "docs/patches.md").read_text()
    listed = {}
    for library, names in re.findall(r"^\| (\w*) *\| (`.*?) \|", page.split("\n## ")[1], re.MULTILINE):
        of_library = listed.setdefault(library.lower(), set()) if library else list(listed.values())[-1]
        of_library.update(re.findall(r"`(.*?)`", names))
    assert listed == {library: {patch.name for patch in rows} for library, rows in patches.PATCHES.items()}


def test_the_manual_lists_every_kernel_that_is_registered_with_torch():
    ptwm_hf.compress_model(torch.nn.Linear(64, 64))
    page, ours = (ROOT / "docs/patches.md").read_text(), str(Path(ptwm_hf.__file__).parent)
    libraries = [
        value
        for module in list(sys.modules.values())
        if str(vars(module).get("__file__")).startswith(ours)
        for value in vars(module).values()
        if isinstance(value, torch.library.Library) and value.ns == "aten"
    ]
    operators = {re.split("[/.]", key)[1] for library in libraries for key in library._op_impls}
    assert "linear" in operators and not [name for name in operators if f"`{name}`" not in page]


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
    patches.require("transformers", patches.PTWM_FILES)


def double(original, start):
    return 2 * original(start)


@pytest.fixture
def library(monkeypatch):
    """An empty module, whose function `count` has a patch that is needed for "doubling"."""
    module, patch = ModuleType("library"), mechanism.Patch("library", "count", "children:double", "doubling")
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setitem(patches.PATCHES, "library", [patch])
    monkeypatch.setattr(children, "double", double, raising=False)
    patch.attach(module)
    return module


def test_a_new_parameter_is_never_lost(library):
    library.count = lambda start, new=0: start + new
    ptwm_hf.install()
    assert library.count(1, new=7) == 8
    with pytest.raises(BackendUnavailableError, match=r"library\.count"):
        patches.require("library", "doubling")


def test_a_module_that_is_half_imported(library):
    ptwm_hf.install()
    library.count = lambda start: start
    patches.require("library", "doubling")
    assert library.count(1) == 2


def test_a_handler_that_cannot_be_imported_refuses_only_what_needs_it(library):
    library.count = lambda start: start
    patches.PATCHES["library"][0].handler = "wings:double"
    ptwm_hf.install()
    assert library.count(1) == 1
    patches.require("library", patches.LOADING)
    with pytest.raises(BackendUnavailableError, match=r"doubling .* is unavailable.*wings cannot be imported"):
        patches.require("library", "doubling")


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
