"""No kernel is used before it has given the CPU's results, and one that fails is replaced."""

import sys
import types

import pytest
import torch
from ptwm_hf.backends import choice, self_check, torch_backend
from ptwm_hf.backends.checked import CheckedBackend
from ptwm_hf.backends.protocol import Matrix, Table

import ptwm_hf
from tests.support import devices
from tests.support.tensors import same, weights

CPU, VALUES = torch.device("cpu"), weights(8, 512)


def product(stream, matrix, x, bias, experts=None):
    values = torch.empty(stream.length - matrix.start, dtype=x.dtype)
    torch_backend.decode(stream, matrix.start, stream.length, values)
    stack = values.view(-1, matrix.outputs, matrix.inputs).float()
    result = (stack[0 if experts is None else experts] @ x.float()[..., None])[..., 0]
    return (result if bias is None else result + bias).to(x.dtype)


def backend(**faults):
    """A sound back end, but for `faults`."""
    functions = {"decode": torch_backend.decode, "gather": torch_backend.gather, "product": product}
    return types.SimpleNamespace(**functions | faults)


def payload_with(**candidates):
    payload = devices.packed(VALUES, CPU, "torch")
    payload.backend = CheckedBackend(CPU, candidates)
    return payload


def use(payload):
    """Checks every operation, and tells whether the products were fused."""
    assert same(payload.read(0, 4096), VALUES.view(-1))
    assert same(payload.gather(Table(0, 8, 512), torch.tensor([5, 2])), VALUES[[5, 2]])
    x, ends = weights(2, 512), torch.tensor([1, 2], dtype=torch.int32)
    results = [payload.product(Matrix(0, 512, 8, True), x, VALUES[0, :8])]
    results.append(payload.routed_product(Matrix(0, 512, 4, True), x, ends))
    if results[0] is not None:
        devices.assert_product(results[0], x, VALUES.t(), VALUES[0, :8])
    if results[1] is not None:
        devices.assert_product(results[1], x, VALUES.view(2, 4, 512).transpose(1, 2))
    return results[1] is not None


def no_compiler(*arguments, **options):
    raise RuntimeError("Failed to find C compiler")


FAULTS = {
    "no compiler": {"decode": no_compiler},
    "a last weight": {"decode": lambda stream, start, stop, out: torch_backend.decode(stream, start, stop - 1, out)},
    "a weight too many": {
        "decode": lambda stream, start, stop, out: torch_backend.decode(stream, start, stop + 1, out)
    },
    "rows out of place": {"gather": lambda *arguments, in_place=False: torch_backend.gather(*arguments[:4])},
    "no bias": {"product": lambda stream, matrix, x, bias, experts: product(stream, matrix, x, None, experts)},
    "one expert": {"product": lambda stream, matrix, x, bias, experts: product(stream, matrix, x, bias)},
    "a term lost": {"product": lambda s, m, x, *rest: product(s, m, x.index_fill(1, torch.tensor(0), 0), *rest)},
}


@pytest.mark.filterwarnings("error")
def test_a_sound_back_end_is_tried_once(monkeypatch):
    payload = payload_with(triton=backend())
    assert use(payload)
    monkeypatch.setattr(self_check, "specimen", no_compiler)
    assert use(payload)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_falls_back_with_one_warning(fault):
    payload = payload_with(triton=backend(**FAULTS[fault]), torch=torch_backend)
    with pytest.warns(UserWarning, match="'triton' back end fails on cpu .*using 'torch'") as caught:
        assert not use(payload) and not use(payload)
    assert len(caught) == 1


def test_the_cpu_is_the_last_resort():
    with pytest.warns(UserWarning, match="C compiler.*using 'cpu'"):
        assert not use(payload_with(torch=backend(decode=no_compiler)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no"), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_running_out_of_memory_is_not_held_against_a_kernel(error):
    def exhausted(*arguments):
        raise error

    payload = payload_with(triton=(kernels := backend(decode=exhausted)), torch=torch_backend)
    with pytest.raises(type(error)):
        payload.read(0, 8)
    kernels.decode = torch_backend.decode
    assert use(payload)


def test_a_first_use_during_capture_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    payload = payload_with(triton=backend())
    payload.backend.device = torch.device("cuda", 0)
    with pytest.raises(ptwm_hf.PtwmError, match="once before capturing"):
        payload.read(0, 8)
    assert payload.backend.name == "triton"


def test_a_missing_back_end_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ptwm_hf.backends.triton_backend", None)
    for name in ("_checked", "_fastest", "warn_if_slow"):
        monkeypatch.setattr(choice, name, getattr(choice, name).__wrapped__)  # without its cache
    with pytest.raises(ptwm_hf.BackendUnavailableError, match=r"ptwm-hf\[cuda\]"):
        ptwm_hf.decode(ptwm_hf.encode(VALUES), backend="triton")
    assert not choice.decodes_quickly(torch.device("cuda", 0))
    with pytest.warns(UserWarning, match=r"slower.*ptwm-hf\[cuda\]"):
        choice.warn_if_slow("cuda")
