"""Pickles of earlier releases name these functions, classes and attributes: in offloaded models, and file handles."""

import functools
import pkgutil

import safetensors

import ptwm_hf
from tests.support.tensors import all_same


def test_the_path_of_an_offloaded_weight_and_a_handle(saved):
    file = saved() / "model.safetensors"
    path = pkgutil.resolve_name("ptwm_hf.integrations.offload:BoundPath")(file)
    opener = functools.partial(pkgutil.resolve_name("ptwm_hf.hub.bases:opener"), None, arguments={})
    vars(path).update(opener=opener, _stamp=(file.stat().st_size, file.stat().st_mtime_ns))
    handles = safetensors.safe_open(path, "pt"), pkgutil.resolve_name("ptwm_hf.api.files:safe_open")(file, "pt", "cpu")
    expected = ptwm_hf.load_file(saved(compress=False) / "model.safetensors")
    assert all(all_same(handle.get_tensors(), expected) for handle in handles)
