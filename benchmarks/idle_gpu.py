"""Lets Triton compile, load and launch kernels for an sm_90 GPU that is not there. No kernel runs.

It replaces the CUDA driver for the rest of the process, so `install` comes before anything that loads the real one.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

_folder = tempfile.TemporaryDirectory()


def install() -> ctypes.CDLL:
    """Returns the driver, whose `on_launch` may be set to a callback."""
    library, source = Path(_folder.name, "libcuda.so.1"), Path(__file__).with_name("idle_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    library.with_suffix("").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"], driver = _folder.name, ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    import torch
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from ptwm_hf.layouts.device import backends, launch

    # Tensors on the CPU and the meta device have no index. These answers are builtins, as torch's own are.
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = type(None), bool
    torch._C._cuda_isCurrentStreamCapturing = bool
    cuda = CudaDriver()
    cuda.get_current_device, cuda.get_device_capability = functools.partial(int, 0), lambda device: (9, 0)
    triton.runtime.driver.set_active(cuda)
    launch.can_be_direct = backends.has_ptx = lambda device: True
    backends.fastest = lambda device_type: backends.TORCH if device_type == "cpu" else backends.TRITON
    return driver
