"""Checks that every device back end must pass, on the CPU or on a GPU."""

import torch

import ptwm_hf
from ptwm_hf.backends import choice
from ptwm_hf.backends.protocol import Matrix
from ptwm_hf.tensor.payloads.device import DevicePayload
from ptwm_hf.tensor.payloads.host import HostPayload
from tests.support import tensors as t
from tests.support.files import ROOT
from tests.support.tensors import FLOATS, same, weights, with_outliers


def check_decoder(device, backend):
    assert choice.for_device(device, backend).__name__.endswith(f"{backend}_backend"), "the self-check failed"
    cases = [with_outliers(weights(2049, dtype=dtype)) for dtype in t.DTYPES[:22]]
    cases += [t.noise(1500, dtype) for dtype in FLOATS] + [weights(n) for n in (1, 63, 64, 65, 32767, 32768, 32769)]
    cases += [weights(3000).float(), weights(3000).half().float().abs(), -weights(999).abs()]
    for tensor in cases:
        payload = DevicePayload.upload(HostPayload.encode(tensor, for_device=True), device, backend)
        assert same(payload.read(0, tensor.numel()), tensor), (tensor.dtype, tensor.shape)

    tensor = with_outliers(weights(100_001))
    payload = DevicePayload.upload(HostPayload.encode(tensor), device, backend)
    for start, stop in [(0, 0), (5, 6), (32_000, 34_000), (65_535, 65_537), (99_000, 100_001)]:
        assert same(payload.read(start, stop), tensor[start:stop])

    # Through the public function: the frozen blobs, and forms that are decoded on the CPU instead.
    golden = ptwm_hf.safe_open(ROOT / "tests/golden/v1/huffman.safetensors")
    for name in golden.offset_keys():
        if hasattr(stored := golden.get_slice(name).stored, "load_blob"):
            blob = torch.from_numpy(stored.load_blob().pages.blob).to(device)
            assert same(ptwm_hf.decode(blob, backend=backend), golden.get_tensor(name)), name
    out = torch.empty_like(tensor, device=device)
    assert same(ptwm_hf.decode(ptwm_hf.encode(tensor, "rans").to(device), out, backend), tensor)


def check_fused_product(device, backend):
    for dtype, batch, columns in [(torch.bfloat16, 1, 2048), (torch.float16, 3, 333), (torch.float32, 4, 1500)]:
        stack, x, bias = (
            weights(2, 9, columns, dtype=dtype),
            weights(batch, columns, dtype=dtype, seed=1),
            weights(9, dtype=dtype),
        )
        stack[0] = torch.nan  # its neighbour in the stream must not notice
        payload = DevicePayload.upload(HostPayload.encode(stack, for_device=True), device, backend)
        result = payload.product(Matrix(9 * columns, columns, 9, True), x.to(device), bias.to(device))
        torch.testing.assert_close(
            result.cpu(), torch.addmm(bias.double(), x.double(), stack[1].double().t()).to(dtype)
        )


def check_garbage_stays_in_bounds(device, backend):
    """Even if the bytes change after they were checked, what lies beyond the blob has no effect."""
    payload, results = DevicePayload.upload(HostPayload.encode(weights(5000)), device, backend), []
    for beyond in (0, 255):
        memory = torch.full((40_000,), beyond, dtype=torch.uint8, device=device)
        payload.stream = payload.stream._replace(blob=memory[: len(payload.blob)].fill_(255))
        results.append(payload.read(0, 5000))
    assert same(*results)
