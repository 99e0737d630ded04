import shutil
import warnings

import pytest

from ptwm_hf.quantize import data
from ptwm_hf.quantize import model as pipeline
from tests.support.calibration import TEXT, byte_tokenizer


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(data, "ROW", 32)
    monkeypatch.setattr(pipeline, "OWN_TOKENS", 1024)
    monkeypatch.setattr(pipeline, "CPU_ROWS", 8)  # with tiny models, the time goes by the number of batches


@pytest.fixture(autouse=True)
def little_data_is_usual():
    warnings.filterwarnings("ignore", "Calibration had only")


@pytest.fixture
def plain(saved, tmp_path):
    """A plain checkpoint with a tokenizer of bytes, beside a file "text"."""
    folder = shutil.copytree(saved(compress=False), tmp_path / "plain")
    byte_tokenizer().save_pretrained(folder)
    (tmp_path / "text").write_text(TEXT)
    return folder
