"""Every reader of safetensors gives weights, and our own functions take and raise what its functions do."""

import inspect
import pickle

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import ptwm_hf
from ptwm_hf.container import header
from tests.support.files import run_python
from tests.support.tensors import all_same, weights

TENSORS = {
    "half": weights(64, 128).half(),
    "float": weights(64, 128).float(),
    "flags": torch.arange(5000) % 7 == 0,
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 4),
}


@pytest.fixture
def paths(tmp_path):
    safetensors.torch.save_file(TENSORS, tmp_path / "plain")
    ptwm_hf.save_file(TENSORS, filename=tmp_path / "small")
    assert (tmp_path / "small").stat().st_size < (tmp_path / "plain").stat().st_size
    return tmp_path / "plain", tmp_path / "small"


def test_deserialize(paths):
    plain, small = (dict(safetensors.deserialize(path.read_bytes())) for path in paths)
    assert small == plain and type(small["half"]["data"]) is type(plain["half"]["data"])


@pytest.mark.parametrize("read", [safetensors.numpy.load_file, lambda path: safetensors.numpy.load(path.read_bytes())])
def test_numpy(paths, read):
    assert all_same({name: torch.from_numpy(array) for name, array in read(paths[1]).items()}, TENSORS)


def test_numpy_slices(paths):
    with safetensors.safe_open(paths[1], "np") as file:
        for index in [(slice(None), 3), (slice(2, 9), slice(1, None, 4)), (5, 5)]:
            assert np.array_equal(file.get_slice("half")[index], TENSORS["half"].numpy()[index])


@pytest.mark.parametrize("name", ["safe_open", "load_file", "save_file"])
def test_the_same_arguments(name):
    stock, ours = (inspect.signature(inspect.unwrap(getattr(home, name))) for home in (safetensors.torch, ptwm_hf))
    if name == "safe_open":
        stock = inspect.signature(safetensors._safetensors_rust.safe_open)
    positional = [name for name, held in stock.parameters.items() if held.kind is not held.KEYWORD_ONLY]
    assert list(ours.parameters)[: len(positional)] == positional and set(stock.parameters) <= set(ours.parameters)


def after_closing(file):
    with file:
        pass
    return file.keys()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda open_, save, path: open_(path, "pt").get_tensor("absent"),
        lambda open_, save, path: open_(path, "pt").get_slice("absent"),
        lambda open_, save, path: open_(path, "pt").get_tensor(3),
        lambda open_, save, path: open_(path, "pt").get_slice("half")[99],
        lambda open_, save, path: after_closing(open_(path, "pt")),
        lambda open_, save, path: open_(path, "abacus"),
        lambda open_, save, path: open_(path, "pt", "abacus"),
        lambda open_, save, path: open_(path, "pt", 1.5),
        lambda open_, save, path: open_(path, "np", "cuda"),
        lambda open_, save, path: open_(path.with_name("absent"), "pt"),
        lambda open_, save, path: (path.write_bytes(path.read_bytes()[:-1]), open_(path, "pt")),
        lambda open_, save, path: save([], path),
        lambda open_, save, path: save({"a": 1}, path),
        lambda open_, save, path: save({1: torch.ones(1)}, path),
        lambda open_, save, path: save(TENSORS, path, {"a": 1}),
        lambda open_, save, path: save(TENSORS, path.with_name("absent") / "file"),
    ],
)
def test_the_same_errors(paths, misuse):
    with pytest.raises(Exception) as stock:
        misuse(safetensors.safe_open, safetensors.torch.save_file, paths[0])
    with pytest.raises(stock.type) as ours:
        misuse(ptwm_hf.safe_open, ptwm_hf.save_file, paths[1])
    copy = pickle.loads(pickle.dumps(ours.value))
    assert type(copy) is ours.type and str(copy) == str(ours.value)


def test_errors_and_arguments_stay_what_they_were(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        ptwm_hf.save_file(TENSORS, path=tmp_path / "absent/file")
    with pytest.raises(TypeError, match="dictionary"):
        ptwm_hf.save_file([], tmp_path / "file")
    ptwm_hf.save_file(TENSORS, path=tmp_path / "file")
    assert all_same(ptwm_hf.load_file(tmp_path / "file", backend="pread"), TENSORS)
    with pytest.raises(safetensors.SafetensorError, match="backend"):
        ptwm_hf.load_file(tmp_path / "file", backend="abacus")


def test_a_large_header_is_parsed_once(tmp_path, monkeypatch):
    ptwm_hf.save_file(TENSORS, tmp_path / "file", {"notes": "x" * (9 << 20)})
    parsed, parse = [], header.parse
    monkeypatch.setattr(header, "parse", lambda raw: parsed.append(1) or parse(raw))
    for _ in range(3):
        assert all_same(safetensors.torch.load_file(tmp_path / "file"), TENSORS)
    assert len(parsed) <= 1


EARLY = """
import functools, multiprocessing, sys
from safetensors import deserialize, safe_open

opener = functools.partial(safe_open, framework="np")


class Reader:
    open = safe_open


def dtypes(path, default=safe_open, *, keyword=safe_open):
    files = [opener(path), *(open_(path, "np") for open_ in (safe_open, Reader().open, default, keyword))]
    raw = dict(deserialize(open(path, "rb").read()))["half"]["dtype"]
    return {raw, *(file.get_slice("half").get_dtype() for file in files)}


if __name__ == "__main__":
    import ptwm_hf

    with multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
        print(dtypes(sys.argv[1]), pool.apply(dtypes, (sys.argv[1],)))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_names_taken_before_the_import(paths, tmp_path, method):
    (tmp_path / "early.py").write_text(EARLY)
    assert run_python(tmp_path / "early.py", paths[1], method).stdout.strip() == "{'F16'} {'F16'}"
