"""All of torch's op_db, with a kept tensor in each place: operators.py [SAMPLES [NAME...]]."""

import faulthandler
import sys

import torch

from tests.support.operators import faults, operators

faulthandler.enable()
most_samples, names = int(sys.argv[1]) if len(sys.argv) > 1 else sys.maxsize, sys.argv[2:]
passed, failed = 0, {}
for name, op in operators().items():
    for dtype in (torch.float32, torch.bfloat16) if name in names or not names else ():
        for case, fault in faults(op, dtype, most_samples):
            passed += fault is None
            if fault and case not in failed:
                failed[case] = fault
                print(f"{case}: {fault}", flush=True)
print(f"{passed} passed, {len(failed)} failed")
sys.exit(bool(failed))
