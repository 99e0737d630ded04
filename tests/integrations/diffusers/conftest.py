import functools

import pytest

import ptwm_hf


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """pipelines(name): that tiny pipeline's plain folder, its compressed folder, and the plain one's image."""
    from tests.support.diffusion import build, image, load

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        build(name).save_pretrained(folder / "plain", max_shard_size="300KB")
        ptwm_hf.compress_checkpoint(folder / "plain", folder / "small")
        return folder / "plain", folder / "small", image(load(folder / "plain"))

    return save
