"""Random commands on seeded trees of models, with kills and two at once. `make forests` runs many more."""

import collections

from tests.support.forests import explore


def test_no_command_loses_a_model(tmp_path):
    counts = sum((explore(tmp_path / str(seed), seed, steps=6) for seed in range(10)), collections.Counter())
    assert all(counts[what] >= 3 for what in ("kills", "pairs", "converted", "left")), counts
