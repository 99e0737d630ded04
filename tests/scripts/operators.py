"""torch's op_db, with a kept tensor in each place. Each operator runs in a process of its own, which may crash.

operators.py [--samples N] [--share F] [NAME...]
"""

import argparse
import multiprocessing
import random
import sys
import warnings

import torch

from tests.support.operators import faults, operators


def check(op, most_samples, calls):
    found = {}
    for dtype in (torch.float32, torch.bfloat16):
        for case, fault in faults(op, dtype, most_samples):
            calls.value += 1
            found |= {case: fault} if fault else {}
    for case, fault in found.items():
        print(f"{case}: {fault}", flush=True)
    sys.exit(bool(found))


parser = argparse.ArgumentParser()
parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most samples of an operator")
parser.add_argument("--share", type=float, default=1.0, help="a seeded part of the operators, besides those named")
parser.add_argument("names", nargs="*")
options, context = parser.parse_args(), multiprocessing.get_context("fork")
warnings.simplefilter("ignore")
torch.set_num_threads(1)
everything, calls, failed = operators(), context.Value("q", lock=False), []
chosen = [*options.names, *random.Random(0).sample(list(everything), round(options.share * len(everything)))]
for dtype in (torch.float32, torch.bfloat16):
    list(faults(everything["mm"], dtype, 2))  # loads the kernels and what torch imports late, once for all children
for name in dict.fromkeys(chosen):
    (child := context.Process(target=check, args=(everything[name], options.samples, calls))).start()
    child.join()
    if child.exitcode:
        failed.append(name)
        print(f"{name}: exit status {child.exitcode}", flush=True)
print(f"{len(set(chosen))} operators, {calls.value} calls, {len(failed)} operators failed")
sys.exit(bool(failed))
