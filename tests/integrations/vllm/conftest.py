import importlib.util
import os

import pytest

if importlib.util.find_spec("vllm"):
    from tests.support.vllm import ENVIRONMENT

    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_TARGET_DEVICE="cpu")

    @pytest.fixture(autouse=True)
    def quick_inspection(monkeypatch):
        """vLLM would import itself again in a new process, for each architecture."""
        monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
