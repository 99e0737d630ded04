"""What `ptwm-hf run` tells the program that it starts, and that program's children, through their environment."""

import os
from collections.abc import Mapping

from ptwm_hf.integrations.state import Load

_VARIABLE = "PTWM_HF_RUN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def environment(base: Mapping[str, str], keep_compressed: bool, fused: bool) -> dict[str, str]:
    mode = "fused" if fused else "keep_compressed" if keep_compressed else ""
    return {**base, _VARIABLE: mode, "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, base.get("PYTHONPATH")]))}


def apply(load: Load) -> None:
    """Give a load that has no quantization of any kind the config that was asked for on the command line."""
    if load.config is None and (mode := os.environ.get(_VARIABLE)):
        from ptwm_hf.config import PtwmConfig

        load.config, load.is_default = PtwmConfig(keep_compressed=True, fused=mode == "fused", mmap=True), True
