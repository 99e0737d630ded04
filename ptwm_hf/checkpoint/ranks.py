"""The processes that `torchrun` starts, as a team that shares one conversion."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed

from ptwm_hf.checkpoint.conversion import Team


class _Ranks(Team):
    def __init__(self) -> None:
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def exchange(self, value: Any) -> list[Any]:
        values = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def launched_team() -> Iterator[Team]:
    """All ranks under torchrun, and otherwise this process alone."""
    if not torch.distributed.is_available() or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Team()
        return
    # A rank with a small share waits for the one with the largest.
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(hours=12))
    try:
        yield _Ranks()
    finally:
        torch.distributed.destroy_process_group()
