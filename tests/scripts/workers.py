"""Reads a compressed file in every kind of child process. Usage: workers.py START_METHOD FILE"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

APPLIED = []


def patch():
    APPLIED.append(1)


def read(path):
    from safetensors.torch import load_file

    return load_file(path)["w"].double().sum().item(), len(APPLIED)


def patches(path):
    """What `read` relies on. Looking at it does not import torch, which takes a spawned child seconds."""
    import safetensors

    return safetensors.safe_open is not safetensors._safetensors_rust.safe_open, len(APPLIED)


def heavy_imports(results):
    results.put(sorted({"torch", "numpy", "transformers"} & set(sys.modules)))


def grandparent(path, results):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results.put(pool.apply(patches, (path,)))


class Rows:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 4

    def __getitem__(self, row):
        from safetensors import safe_open

        with safe_open(self.path, "pt") as file:
            return file.get_slice("w")[row], file.get_tensor("w")[row]


class Reader(multiprocessing.Process):
    def __init__(self, path, results):
        super().__init__()
        self.path, self.results = path, results

    def run(self):
        import torch

        torch.set_num_threads(2)  # a forked child must not wait for its parent's threads
        self.results.put(read(self.path))


def result_of(process, results):
    process.start()
    result = results.get(timeout=200)
    process.join()
    return result


def main(method, path):
    multiprocessing.set_start_method(method)
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(["__main__", "torch"])
    import torch
    from safetensors.torch import load_file

    from ptwm_hf.utils import multi_process_patcher

    multi_process_patcher(patch)
    multi_process_patcher(patch)
    torch.set_num_threads(2)
    weight, expected = load_file(path)["w"], read(path)
    assert weight.dtype == torch.bfloat16 and expected[1] == 1

    loader = torch.utils.data.DataLoader(Rows(path), batch_size=2, num_workers=2, persistent_workers=True, timeout=200)
    for _ in range(2):
        for rows in zip(*loader, strict=True):
            assert torch.equal(torch.cat(rows), weight[:4])
    task, result = (patches, (True, 1)) if method == "spawn" else (read, expected)
    with multiprocessing.Pool(1) as pool:
        assert pool.apply_async(task, (path,)).get(200) == result
    with ProcessPoolExecutor(1) as executor:
        assert executor.submit(task, path).result(200) == result
    results = multiprocessing.Queue()
    assert result_of(Reader(path, results), results) == expected
    assert result_of(multiprocessing.Process(target=grandparent, args=(path, results)), results) == (True, 1)
    if method == "spawn":
        assert result_of(multiprocessing.Process(target=heavy_imports, args=(results,)), results) == []


if __name__ == "__main__":
    main(*sys.argv[1:])
