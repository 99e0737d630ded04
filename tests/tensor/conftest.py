import pytest

from ptwm_hf.tensor.payloads.host import HostPayload


@pytest.fixture
def decoded(monkeypatch):
    """The number of elements in each read."""
    sizes, read = [], HostPayload.read_into
    monkeypatch.setattr(HostPayload, "read_into", lambda p, a, b, out: sizes.append(b - a) or read(p, a, b, out))
    return sizes
