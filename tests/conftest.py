import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.hub import Hub

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test processes share the cores
os.environ["HF_HUB_DISABLE_XET"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if "sweep" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(architecture, compress, **options): a folder with that tiny model, which tests must not change."""
    import ptwm_hf  # noqa: F401
    from tests.support.models import build

    folders = {}

    def save(name="llama", compress=True, seed=0, **options):
        key = repr((name, compress, seed, options))
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp(name)
            build(name, seed=seed).save_pretrained(folders[key], compress=compress or None, **options)
        return folders[key]

    return save


@pytest.fixture
def exact_products_decode(monkeypatch):
    """Turns off the exact kernels, so that a product which decodes nothing is a fused one."""
    monkeypatch.setattr("ptwm_hf.tensor.probes.exact_order", lambda *_: None)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the real client, here and in child processes, at a loopback Hub with an empty cache."""
    import huggingface_hub
    import transformers.utils.hub
    from huggingface_hub import constants

    shared = getattr(transformers.utils.hub, "hf_api", None)
    clients = [huggingface_hub.hf_api.api, *([shared()] if callable(shared) else [])]  # before the endpoint changes
    server, cache = Hub(), str(tmp_path / "hub-cache")
    for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": cache, "HF_TOKEN": "hf_loopback"}.items():
        monkeypatch.setenv(name, value)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
    if hasattr(constants, "HF_URL_HOSTS"):
        monkeypatch.setattr(constants, "HF_URL_HOSTS", {*constants.HF_URL_HOSTS, "127.0.0.1"})
    for api in clients:
        monkeypatch.setattr(api, "endpoint", server.url)
    assert huggingface_hub.HfApi().endpoint == server.url
    yield server
    server.shutdown()
    server.server_close()
