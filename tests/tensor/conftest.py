import pytest

from ptwm_hf.layouts.tiered.layout import TieredLayout
from tests.support.layouts import record_decoding


@pytest.fixture
def decoded(monkeypatch):
    """The number of elements in each read."""
    return record_decoding(monkeypatch, TieredLayout)
