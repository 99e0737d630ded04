"""Decoded tensors lie in memory that is advised to use huge pages, unless that is switched off."""

import platform
from pathlib import Path

import pytest

from tests.support.files import run_code

CODE = """
import re, torch
from ptwm_hf.codec.tensors import allocate

def is_advised(address):
    for start, stop, flags in mappings:
        if int(start, 16) <= address < int(stop, 16):
            return "hg" in flags.split()

small, large = [allocate((1 << 20,), torch.uint8) for _ in range(60)], allocate((40 << 20,), torch.uint8)
mappings = re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read(), re.S | re.M)
print(sum(is_advised(t.data_ptr()) for t in small) > 20, is_advised(large.data_ptr() + (1 << 20)))
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc, and a kernel with transparent huge pages",
)
@pytest.mark.parametrize(("setting", "expected"), [("1", "True True"), ("0", "False False")])
def test_the_advice(setting, expected):
    assert run_code(CODE, env={"PTWM_HF_HUGE_PAGES": setting}).stdout.strip() == expected
