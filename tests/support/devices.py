"""Checks that every device back end must pass, on the CPU or on a GPU."""

import itertools

import torch
from ptwm_hf.backends import choice, packing
from ptwm_hf.backends.protocol import Matrix, Table
from ptwm_hf.tensor.payloads.device import DevicePayload

import ptwm_hf
from tests.support import tensors as t
from tests.support.files import ROOT
from tests.support.tensors import same, weights, with_outliers

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def packed(tensor, device, backend):
    """`tensor` in the device layout, even where that is no smaller."""
    flat = tensor.reshape(-1)
    stream = packing.pack_floats(lambda start, stop, out: out.copy_(flat[start:stop]), tensor.dtype, len(flat))
    return DevicePayload(stream.over(stream.data.to(device)), tuple(tensor.shape), backend)


def packed_levels(levels, device, backend):
    """The payload, and its values."""
    stream = packing.pack_levels(levels)
    return DevicePayload(stream.over(stream.data.to(device)), levels.shape, backend), t.values_of(levels)


def check_decoding(device, backend):
    cases = [with_outliers(weights(2056, dtype=dtype)) for dtype in FLOATS] + [t.noise(1501, d) for d in FLOATS]
    cases += [weights(n) for n in (1, 1023, 1024, 1025, 33_000)] + [torch.zeros(2048).bfloat16(), -weights(999).abs()]
    cases += [weights(3000).float(), weights(3000, dtype=torch.float16).float()]
    cases += [torch.arange(1 << 16).short().view(dtype) for dtype in FLOATS[:2]]
    for tensor in cases:
        assert same(packed(tensor, device, backend).read(0, tensor.numel()), tensor), (tensor.dtype, tensor.shape)

    tensor = with_outliers(weights(10_001))
    payload = packed(tensor, device, backend)
    for start, stop in [(0, 0), (5, 6), (1016, 1032), (1023, 5121), (4096, 8192), (9000, 10_001)]:
        for before in (8, 3):  # an aligned target, and one that is not
            out = torch.ones(stop - start + 24, dtype=tensor.dtype, device=device)
            payload.read_into(start, stop, out[before:])
            assert same(out, torch.cat([tensor.new_ones(before), tensor[start:stop], tensor.new_ones(24 - before)]))


def check_public_decode(device, backend):
    golden = ptwm_hf.safe_open(ROOT / "tests/golden/v1/huffman.safetensors")
    for name in golden.offset_keys():
        if hasattr(stored := golden.get_slice(name).stored, "load_blob"):
            blob = torch.from_numpy(stored.load_blob().pages.blob).to(device)
            assert same(ptwm_hf.decode(blob, backend=backend), golden.get_tensor(name)), name
    for tensor in [*(weights(2049, dtype=dtype) for dtype in t.DTYPES[:22]), weights(0, 3), weights(1)[0]]:
        assert same(ptwm_hf.decode(ptwm_hf.encode(tensor).to(device), backend=backend), tensor), tensor.dtype
    tensor = weights(50, 101)
    out = torch.empty_like(tensor, device=device)
    assert same(ptwm_hf.decode(ptwm_hf.encode(tensor, "rans").to(device), out, backend), tensor)


def check_lookups(device, backend):
    for dtype, width in [(torch.bfloat16, 576), (torch.bfloat16, 5), (torch.float16, 1024), (torch.float32, 2050)]:
        table = with_outliers(weights(9, width, dtype=dtype))
        indices = torch.tensor([7, 9, 0, 9, 7, 9, 3, 9], dtype=torch.int32, device=device)[::2]
        assert same(packed(table, device, backend).gather(Table(width, 8, width), indices), table[1:][[7, 0, 7, 3]])

    stack = weights(6, 1200)
    for ends, decoded in [([0, 2, 2, 2, 3, 3], [1, 4]), ([1, 1, 1, 1, 1, 9], range(6)), ([0] * 6, [])]:
        out, expected = stack.new_zeros(7300, device=device), torch.zeros_like(stack)
        expected[decoded] = stack[decoded]
        on_device = torch.tensor(ends, dtype=torch.int32, device=device)
        packed(stack, device, backend).read_reached(Table(0, 6, 1200), on_device, out, ends[-1])
        assert same(out[:7200], expected.view(-1)) and not out[7200:].any()


def check_levels(device, backend):
    cases = [t.levels(23, 200, dtype, 10, centred=dtype != torch.float16) for dtype in FLOATS]
    cases += [t.levels(700, 3, band_rows=64, centred=True), t.levels(2, 2999, band_rows=1, spread=0.003)]
    cases += [t.levels(9, 256, spread=300), t.levels(9, 256, torch.float32)]
    next(cases[-1].bands()).integers[0, :2] = torch.tensor([(1 << 31) - 1, -1 << 31])
    cases += [t.levels(9, 256, centred=True), t.levels(9, 256)]
    for levels, largest in zip(
        cases[-2:], (503, 504), strict=True
    ):  # the most that two planes and a byte hold, and more
        next(levels.bands()).integers.clamp_(-largest, largest)[0, 0] = largest
    for levels in cases:
        payload, values = packed_levels(levels, device, backend)
        assert same(payload.read(0, values.numel()), values.view(-1)), levels
        picks = [len(values) - 1, 0]
        assert same(payload.gather(Table(0, *values.shape), torch.tensor(picks, device=device)), values[picks])


def assert_product(result, x, matrices, bias=0):
    expected = (x.double()[:, None] @ matrices.double())[:, 0] + bias
    eps = torch.finfo(x.dtype).eps
    torch.testing.assert_close(result.cpu().double(), expected, rtol=eps, atol=1e-6 * float(expected.abs().max()))
    assert result.dtype == x.dtype


def check_products(device, backend):
    cases = [(torch.bfloat16, batch, 2048, True) for batch in (1, 2, 8)] + [(torch.float16, 3, 333, True)]
    cases += [(torch.float32, 5, 1504, True), (torch.bfloat16, 1, 1536, False), (torch.float16, 7, 72, False)]
    for dtype, batch, width, transposed in cases:
        stack = weights(3, 9, width, dtype=dtype)
        stack[0] = stack[2] = torch.nan  # its neighbours in the stream must not be noticed
        matrix = stack[1].t() if transposed else stack[1]
        x, bias = weights(batch, len(matrix), dtype=dtype, seed=1) * 50, weights(matrix.shape[1], dtype=dtype)
        unaligned = torch.cat([x.new_ones(1), x.view(-1)]).to(device)[1:].view(x.shape)
        where = Matrix(9 * width, *matrix.shape, transposed)
        assert_product(packed(stack, device, backend).product(where, unaligned, bias.to(device)), x, matrix, bias)

    payload, values = packed_levels(t.levels(10, 1200, band_rows=4, centred=True), device, backend)
    for matrix, transposed in [(values.t(), True), (values, False)]:
        x = weights(2, len(matrix))
        assert_product(payload.product(Matrix(0, *matrix.shape, transposed), x.to(device), None), x, matrix)


def check_routed_products(device, backend):
    for transposed, width in [(True, 1096), (True, 35), (False, 1096)]:
        stack = weights(4, 6, width)
        stack[2] = torch.nan
        matrices, ends = stack.transpose(1, 2) if transposed else stack, torch.tensor([1, 3, 3, 4], dtype=torch.int32)
        x, first = weights(4, matrices.shape[1], seed=1), Matrix(0, *matrices.shape[1:], transposed)
        result = packed(stack, device, backend).routed_product(first, x.to(device), ends.to(device))
        assert_product(result, x, matrices[[0, 1, 1, 3]])


def scrambled(device, backend):
    """Payloads whose bytes changed after they were built, as by a stray write."""
    payloads = [packed(weights(5, 1000, dtype=dtype), device, backend) for dtype in (torch.bfloat16, torch.float32)]
    payloads.append(packed_levels(t.levels(5, 1000, band_rows=2, centred=True), device, backend)[0])
    for payload, header in itertools.product(payloads, (-1, 0x7FFFFFFF, -0x80000000)):
        payload.stream.parts.records.zero_()  # every pair escapes
        payload.stream.parts.headers.fill_(header)
        yield payload


def check_all(device, backend):
    checks = [check_decoding, check_public_decode, check_lookups, check_levels]
    for check in checks + [check_products, check_routed_products] * (backend == "triton"):
        check(device, backend)
    assert choice.for_device(device, backend).name == backend, "a self-check failed"
