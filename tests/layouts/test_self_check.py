"""No kernel is used before it has given the CPU's results, and one that fails is given up alone."""

import sys

import pytest
import torch

import ptwm_hf
from ptwm_hf.layouts.base import Matrix, Table
from ptwm_hf.layouts.device import backends, launch, self_check
from ptwm_hf.layouts.device.launch import LaunchMode
from ptwm_hf.layouts.float_rows.layout import FloatRowLayout
from ptwm_hf.layouts.level_rows.layout import LevelRowLayout
from ptwm_hf.layouts.tiles.layout import TileLayout
from tests.support import devices, layouts
from tests.support import tensors as t
from tests.support.tensors import same, weights

TARGET, LEVELS = devices.Target(torch.device("cpu"), "triton"), devices.stacked(2, 4, 512, spread=2)
KINDS = {
    TileLayout: lambda: (TARGET.tiles(weights(2, 4, 512)), weights(2, 4, 512)),
    FloatRowLayout: lambda: (TARGET.float_rows(weights(2, 4, 512)), weights(2, 4, 512)),
    LevelRowLayout: lambda: (TARGET.level_rows(LEVELS), t.values_of(LEVELS)),
}
pytestmark = pytest.mark.filterwarnings("error")


class Kernels:
    """Stand-ins for a layout's Triton kernels, by its reference decoder. They are sound unless a test spoils them."""

    def __init__(self, kind, monkeypatch):
        self.layout, self.values = KINDS[kind]()
        self.modes, self.by_torch = [], kind.read_by_torch
        monkeypatch.setattr(self_check, "_results", {})
        monkeypatch.setattr(self_check, "_warned", set())
        monkeypatch.setattr(
            kind, "bind_read_kernel", lambda layout, read, mode: lambda *given: self.read(layout, read, *given)
        )
        monkeypatch.setattr(kind, "bind_product_kernel", lambda *question: self._bound(*question))

    def _bound(self, layout, plan, matrix, batch, mode):
        def product(x, bias, experts=None):
            self.modes.append(mode)
            return self.multiply(self.weights(layout, matrix), x, bias, experts, mode)

        return product

    def read(self, layout, read, out, indices=None):
        self.by_torch(layout, read, out, indices)

    def weights(self, layout, matrix):
        if levels := layout.levels():
            values = torch.cat([band.values(torch.float32) for band in levels.bands()]).view(-1)
        else:
            self.by_torch(
                layout, self_check.Read(Table(0, 1, layout.numel)), values := torch.empty(layout.numel).bfloat16()
            )
        return values[matrix.start :].view(-1, matrix.outputs, matrix.inputs).double()

    def multiply(self, stack, x, bias, experts, mode):
        result = (stack[0 if experts is None else experts] @ x.double()[..., None])[..., 0]
        return (result if bias is None else result + bias).to(x.dtype)

    def use(self):
        """Checks every operation, and tells which products were fused: a vector's, a batch's, and the routed one."""
        layout, values, x = self.layout, self.values, weights(3, 512)
        assert same(layout.decode(0, 4096), values.view(-1))
        assert same(layout.gather(Table(0, 8, 512), torch.tensor([5, 2])), values.view(8, -1)[[5, 2]])
        matrix, bias, picks = Matrix(0, 512, 4, True), weights(4), torch.tensor([0, 1, 1])
        results = [layouts.product(layout, matrix, x[:count], bias) for count in (1, 3)]
        for result in (each for each in results if each is not None):
            devices.assert_product(result, x[: len(result)], values[0].t(), bias, rounded=True)
        if routed := layout.bind_routed(matrix, 2, 3):
            devices.assert_product(routed(x, picks), x, values.mT[picks], rounded=True)
        return [result is not None for result in (*results, routed)]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def kernels(request, monkeypatch):
    return Kernels(request.param, monkeypatch)


def no_compiler(*arguments, **options):
    raise RuntimeError("Failed to find C compiler")


def test_a_sound_kernel_is_tried_once_for_all_its_batch_sizes(kernels, monkeypatch):
    assert all(kernels.use())
    monkeypatch.setattr(type(kernels.layout), "sample", no_compiler)
    assert all(kernels.use()) and kernels.layout.bind_linear(Matrix(0, 512, 4, True), (2, 2))


READ_FAULTS = {
    "no compiler": no_compiler,
    "a last weight": lambda read, layout, question, out, indices=None: (
        read(layout, question, out, indices),
        out.view(-1)[question.table.width * max(question.picks, 1) - 1].zero_(),
    ),
    "a weight too many": lambda read, layout, question, out, indices=None: (
        read(layout, question, out, indices),
        out.view(-1)[question.table.width * max(question.picks, 1) :][:1].zero_(),
    ),
    "rows out of place": lambda read, layout, question, *given: read(layout, question._replace(in_place=False), *given),
}


@pytest.mark.parametrize("fault", READ_FAULTS)
def test_a_faulty_decoder_gives_way_to_torch_with_one_warning(kernels, fault):
    sound = kernels.read
    kernels.read = lambda *given: READ_FAULTS[fault](sound, *given)
    with pytest.warns(UserWarning, match="decoding kernel fails on cpu .*using torch's operators") as caught:
        assert all(kernels.use()) and all(kernels.use())
    assert len(caught) == 1


PRODUCT_FAULTS = {  # each changes the stack, x, the bias and the experts; and which products are still fused then
    "no bias": (lambda stack, x, bias, experts: (stack, x, None, experts), [False, False, True]),
    "one expert": (lambda stack, x, bias, experts: (stack, x, bias, None), [True, True, False]),
    "a term lost": (lambda stack, x, *rest: (stack, x.index_fill(1, torch.tensor(0), 0), *rest), [False] * 3),
    "the last row": (lambda stack, *rest: (stack.index_fill(1, torch.tensor(-1), 0), *rest), [False] * 3),
    "the last vector": (lambda stack, x, *rest: (stack, torch.cat([x[:-1], x[:1]]), *rest), [False] * 3),
}


@pytest.mark.parametrize("fault", PRODUCT_FAULTS)
def test_a_faulty_product_is_not_used(kernels, fault):
    (spoil, fused), sound = PRODUCT_FAULTS[fault], kernels.multiply
    kernels.multiply = lambda *given: sound(*spoil(*given[:-1]), given[-1])
    with pytest.warns(UserWarning, match="fused kernel fails on cpu .*using the exact product") as caught:
        assert kernels.use() == fused == kernels.use()
    assert len(caught) == 1


@pytest.mark.parametrize("kind", [FloatRowLayout, LevelRowLayout])
@pytest.mark.parametrize(
    ("is_faulty", "chosen", "instead"),
    [
        (lambda mode: mode.uses_ptx, LaunchMode(is_direct=True), "its twin without PTX"),
        (lambda mode: mode.is_direct, LaunchMode(uses_ptx=True), "Triton's public launch"),
    ],
)
def test_ptx_and_the_direct_launch_each_have_a_fallback(kind, is_faulty, chosen, instead, monkeypatch):
    """The fault is the lowest bit of a quarter of the weights."""
    kernels, matrix = Kernels(kind, monkeypatch), Matrix(0, 512, 4, True)
    sound = kernels.multiply

    def multiply(stack, x, bias, experts, mode):
        if is_faulty(mode):
            stack[..., -stack.shape[-1] // 4 :] *= 1 + 2.0**-7
        return sound(stack, x, bias, experts, mode)

    kernels.multiply = multiply
    for module, name in [(backends, "has_ptx"), (launch, "can_be_direct")]:
        monkeypatch.setattr(module, name, lambda device: True)
    with pytest.warns(UserWarning, match=f"using {instead}"):
        layouts.product(kernels.layout, matrix, weights(3, 512), None)
    assert kernels.modes[-1] == chosen and any(not mode.uses_ptx for mode in kernels.modes)


def test_the_cpu_is_the_last_resort(kernels, monkeypatch):
    monkeypatch.setattr(type(kernels.layout), "read_by_torch", no_compiler)
    kernels.layout.backend = "torch"
    with pytest.warns(UserWarning, match="C compiler.*using the CPU"):
        assert not self_check.torch_reads(kernels.layout)
    monkeypatch.setattr(type(kernels.layout), "read_by_torch", kernels.by_torch)
    monkeypatch.setattr(type(kernels.layout), "_read_on_device", no_compiler)
    assert not any(kernels.use())


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no"), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_running_out_of_memory_is_not_held_against_a_kernel(kernels, error):
    def exhausted(*arguments):
        raise error

    kernels.read = exhausted
    with pytest.raises(type(error)):
        kernels.use()
    del kernels.read
    assert all(kernels.use())


def test_a_first_use_during_capture_says_what_to_do(kernels, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ptwm_hf.PtwmError, match="once before capturing"):
        patch.setattr(backends, "is_capturing", lambda device: True)
        kernels.use()
    assert all(kernels.use())


def test_a_missing_back_end_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in ("fastest", "warn_if_slow"):
        monkeypatch.setattr(backends, name, getattr(backends, name).__wrapped__)  # without its cache
    with pytest.raises(ptwm_hf.BackendUnavailableError, match=r"ptwm-hf\[cuda\]"):
        ptwm_hf.decode(ptwm_hf.encode(weights(8, 512)), backend="triton")
    assert backends.fastest("cuda") == "torch"
    with pytest.warns(UserWarning, match=r"slower.*ptwm-hf\[cuda\]"):
        backends.warn_if_slow("cuda")
