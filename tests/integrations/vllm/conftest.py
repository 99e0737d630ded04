import importlib.util
import os

if importlib.util.find_spec("vllm"):
    from tests.support.vllm import ENVIRONMENT

    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_TARGET_DEVICE="cpu")
