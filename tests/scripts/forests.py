"""The long run of tests/checkpoint/test_forests.py: python tests/scripts/forests.py COUNT [FIRST_SEED]"""

import argparse
import collections
import sys
import tempfile
import traceback
from pathlib import Path

import transformers

from tests.support.forests import explore

if __name__ == "__main__":
    transformers.logging.set_verbosity_error(), transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=1000)
    count, first = vars(parser.parse_args()).values()
    totals, failed = collections.Counter(), []
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                totals += explore(Path(folder), seed, steps=8)
            except Exception:
                traceback.print_exc()
                failed.append(seed)
    print(f"{count} forests: {dict(totals)}; failed: {failed}")
    sys.exit(bool(failed))
