"""The one rule for replacing or removing a model's files. Every save and conversion puts its files to it.

1. Nothing goes that the work itself needs: its source, or a base model, under any name.
2. Nothing goes that another model under the given path needs. A base may only change its form.
3. Before old weights go, the new ones are read back as they will stand, through the bases that a later load will find.
4. Those bases are locked while the new files move in, and must not have changed since they were first read.
"""

import filecmp
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ptwm_hf import limits
from ptwm_hf.checkpoint import inventory, names, places, runs
from ptwm_hf.checkpoint.dependents import Dependents, Kind, Use
from ptwm_hf.checkpoint.places import PathLike
from ptwm_hf.checkpoint.staging import Change
from ptwm_hf.checkpoint.tree import Tree
from ptwm_hf.checkpoint.weight_sets import Opener, WeightSet
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.container import writer
from ptwm_hf.container.marks import is_marked
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import FileSource, Source
from ptwm_hf.errors import PtwmError, located


@dataclass
class Safeguard:
    """The rule, with what one save or conversion tells it. `staging` calls `read_back`, then `confirm`."""

    opener: Opener
    others: Dependents | Path | None = None  # the other models; of a folder, a survey is made when one is needed
    sources: Sequence[PathLike] = ()
    base_files: Sequence[PathLike] = ()  # of the source's own bases
    bases: Sequence[WeightSet] = ()  # that the new differences are taken from
    originals: Sequence[WeightSet] = ()  # in place: the same weights, in the form that goes
    entries: Sequence[str] | None = None  # of the new weights, if their names do not tell
    is_single_file: bool = False  # the user named one file, which may be a shard of the index beside it
    recheck: Callable[[], None] | None = None  # raises if anything else that the work has read is out of date
    _found_bases: list[WeightSet] = field(default_factory=list, init=False)

    def obstacle(self, going: Iterable[Path], chain: int = 0) -> str | None:
        """Why the names `going` may not be replaced or removed, if anything speaks against it.

        `chain` is the number of base models that the new weights will have behind them.
        """
        slots = {places.slot(path): path for path in going if os.path.lexists(path)}
        if not slots:
            return None
        base_files = [*self.base_files, *(path for base in (*self.bases, *self._found_bases) for path in base.paths)]
        base_configs = {Path(path).with_name(names.CONFIG) for path in base_files}
        for what, needed in (("the source", self.sources), ("the base model", [*base_files, *base_configs])):
            for step in (step for path in needed for step in places.route(path)):
                if path := slots.get(places.slot(step)):
                    return f"{path}: writing it would overwrite {what}"
        at_stake = [path for path in slots.values() if names.is_weights(path.name) or path.name == names.CONFIG]
        if self.others is None or not at_stake:
            return None
        others = Dependents([self.others], self.opener) if isinstance(self.others, Path) else self.others
        for path in at_stake:
            for use in others.of(path):
                if places.slot(use.user) not in slots and (harm := self._harm(use, chain)):
                    return f"{path}: {harm}"
        return None

    def check(self, going: Iterable[Path], chain: int = 0) -> None:
        """Raise if there is an `obstacle`."""
        if obstacle := self.obstacle(going, chain):
            raise PtwmError(obstacle if self.originals else f"{obstacle}; choose another destination")

    def read_back(self, change: Change) -> list[Path]:
        """Read the new weights as they will stand. Returns the folders of their bases, which are to be locked."""
        self.require_unchanged()
        new, originals = self._open_new(change), {weights.entry: weights for weights in self.originals}
        self._found_bases = [base for weights in new for base in weights.ancestors()]
        # Trainer deletes an older checkpoint once it has a new one.
        is_at_stake = runs.is_checkpoint(change.folder) or any(names.is_weights(path.name) for path in change.going)
        for weights in new:
            if weights.entry in originals:
                _compare_sets(originals[weights.entry], weights)
            elif is_at_stake or change.folder / weights.entry in change.going:
                for shard in weights.shards.values():
                    verify(shard)
        folders = {step.parent for base in self._found_bases for path in base.paths for step in places.route(path)}
        # What a cache holds only ever changes its form.
        return [folder for folder in folders if not inventory.repo_around(folder)]

    def confirm(self, change: Change) -> None:
        """The last check, which runs with the destination and the bases locked."""
        self.require_unchanged()
        self.check(path for path in change.going if not _is_same_config(path, change.staged))

    def require_unchanged(self) -> None:
        """Raise if the originals or a base are no longer the files that were read."""
        watched = {"it": self.originals, "this base model": [*self.bases, *self._found_bases]}
        for what, sets in watched.items():
            for source in (source for weights in sets for source in weights.sources):
                if not source.is_current():
                    raise PtwmError(f"{source.name}: {what} was changed or removed meanwhile; try again")
        if self.recheck:
            self.recheck()

    def _harm(self, use: Use, chain: int) -> str | None:
        is_same_weights = bool(self.originals)
        if use.kind is Kind.BASE and not is_same_weights:
            return f"it is the base model of {use.user}, which could not be read without it"
        if use.kind is not Kind.OTHER_LINK and use.opened != use.needed:
            return f"a link in another model leads to it ({use.opened})"
        if use.kind is Kind.BASE and use.distance + chain > limits.BASE_CHAIN:
            return f"it is a base model of {use.user}, whose chain may be at most {limits.BASE_CHAIN} long"
        if use.kind is Kind.LISTING:
            is_beside = places.is_same(use.user.parent, use.needed.parent)
            # A config has its say in the guard, and an index beside it still finds the same weights.
            if not (is_beside and (is_same_weights or self.is_single_file or use.user.name == names.CONFIG)):
                return f"it is part of another model ({use.user})"
        return None

    def _open_new(self, change: Change) -> list[WeightSet]:
        tree, opener, entries = _Afterwards(change), self.opener.fresh(), self.entries
        if self.originals:
            return [WeightSet(tree, weights.entry, opener) for weights in self.originals]
        if not any(map(is_marked, change.staged.values())):
            return []  # plain files have no checksums to verify, and no base
        if entries is None:
            written = [path.relative_to(change.folder).as_posix() for path in change.staged]
            entries = list(filter(names.is_safetensors, names.chosen_entries(written).values()))
        return [WeightSet(tree, entry, opener) for entry in entries]


class _Afterwards(Tree):
    """The staged files, each under the path that it will have."""

    def __init__(self, change: Change) -> None:
        self.label, self._change = str(change.folder), change

    def find(self, name: str) -> Source | None:
        place = self._change.folder / name
        if place not in self._change.staged:
            return None
        source = FileSource(self._change.staged[place])
        source.name = f"the new {place}"
        if not place.is_symlink():  # or it would seem to lie where the link, which is about to go, leads
            source.path = os.path.abspath(place)
        return source


def compare(old: Shard, new: Shard) -> None:
    """Raise unless both stand for the same plain file, byte for byte."""
    with located(old.source.name):
        header = writer.original_header(old)
        is_same_header = not header or header == writer.original_header(new)
        if not is_same_header or (old.specs, old.metadata or None) != (new.specs, new.metadata or None):
            raise PtwmError("the converted file has another header, so the original stays")
    for name in old.specs:
        first, second = old.open(name), new.open(name)
        for span in windows(0, first.size, 4 * WINDOW):
            if not np.array_equal(first.read_bytes(*span), second.read_bytes(*span)):
                with first.located:
                    raise PtwmError("it differs in the converted file, so the original stays")


def verify(shard: Shard) -> None:
    """Raise unless every checksum holds and every tensor decodes."""
    for name in shard.specs:
        shard.open(name).verify()


def _compare_sets(old: WeightSet, new: WeightSet) -> None:
    if old.index and new.index and old.index.plain({}) != new.index.plain({}):
        raise PtwmError(f"{old.index.name}: it could not be restored byte for byte")
    for file, shard in old.shards.items():
        compare(shard, new.shards[file])


def _is_same_config(path: Path, staged: Mapping[Path, Path]) -> bool:
    """A config that is written again as it was changes nothing for those who share it."""
    is_config = path.name == names.CONFIG and path in staged and path.is_file()
    return is_config and filecmp.cmp(path, staged[path], shallow=False)
