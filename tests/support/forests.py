"""Seeded trees of models, caches, links and bases, with random commands on them, and what must hold after each.

After every command, killed or not, alone or beside another, each model that loaded before loads with the same bits.
Only the target of a save may have the new ones. What a command reports as left is unchanged.
"""

import collections
import contextlib
import json
import os
import random
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import ptwm_hf
from ptwm_hf import PtwmConfig, PtwmError
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.in_place import Conversion
from ptwm_hf.checkpoint import staging
from ptwm_hf.codec.recipe import Recipe
from tests.support import stores
from tests.support.files import is_compressed, split
from tests.support.kills import KILLED, REFUSED, interleaved
from tests.support.stores import Tiny, cached, into_cache, is_guarded, linked, plant, tiny
from tests.support.tensors import all_same

# Beside the seeds of a model's weights: it may have others or none, or its chain of bases may have grown too long.
ANYTHING, TOO_DEEP = "anything", "too deep"


class Model(NamedTuple):
    folder: Path
    variant: str | None = None


class Command(NamedTuple):
    text: str
    run: object
    path: Path  # the one that it is given
    seed: int | None = None  # of the weights that it saves there; None for `--in-place`
    base: Path | None = None


class Forest:
    def __init__(self, root, seed):
        self.root, self.random, self.counts = root, random.Random(seed), collections.Counter()
        self.log = [f"forest {seed}"]
        self.seeds = {}  # for each model that loads, the seeds of the weights that it may have
        self.saved = set()  # compressed from the start
        self.blob_links = set()  # which the manual says break when only their cache is given
        self.patchworks = set()  # whose files may be partly links, which cannot follow when the others change form
        self._names, self._is_settled = iter(range(1, 10**6)), True
        self.add_plain(), self.add_plain()
        growers = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(self.random.randint(3, 9)):
            grow = self.random.choice(growers)
            self.log.append(grow.__name__)
            grow()

    # The tree.

    def add_plain(self):
        seed = next(self._names)
        self._note(plant(self._place(), seed, self._maybe(), config=self._maybe(0.85)), seed)

    def add_variant(self):
        if folders := [model.folder for model in self._local() if not model.variant and self._is_plain(model)]:
            model, seed = Model(self.random.choice(folders), "v"), next(self._names)
            if model not in self.seeds:
                other = plant(self._place(), seed, self._maybe(), "v", config=False)
                self._note(other, seed, "v")
                for file in other.iterdir():
                    self.random.choice([shutil.copy, shutil.copy, os.link, os.symlink])(file, model.folder / file.name)
                self._note(model.folder, seed, "v")
                self.patchworks.add(model.folder)

    def add_saved(self):
        folder, seed = self._place(), next(self._names)
        if self._maybe():
            tiny(seed).save_pretrained(folder, compress=True, max_shard_size=self._shard_size())
        else:
            ptwm_hf.compress_checkpoint(self._outside(seed), folder, PtwmConfig("rans"))
        self.saved.add(self._note(folder, seed))

    def add_differences(self):
        base = self._base()
        for _ in range(self.random.choice([1, 1, 2, 8])):
            folder, seed = self._place(), next(self._names)
            with contextlib.suppress(PtwmError):  # the chain is as long as it may be
                ptwm_hf.compress_checkpoint(self._outside(seed), folder, PtwmConfig(base_model=base))
                self.saved.add(self._note(base := folder, seed))

    def add_links(self):
        source = self.random.choice([model for model in self.seeds if not model.variant])
        if not self._is_plain(source) and any(self._base_of(file) for file in stores.weight_files(*source)):
            return
        link = self.random.choice([os.symlink, _relative_link, _hard_link, _link_to_the_end])
        folder = linked(source.folder, self._place(), link, config=not self._is_plain(source) or self._maybe())
        for variant in (None, "v"):
            if seeds := self.seeds.get(Model(source.folder, variant)):
                self._note(folder, *seeds, variant)
        if source.folder in self.blob_links or (link is _link_to_the_end and "blobs" in str(_end(folder))):
            self.blob_links.add(folder)

    def add_link_to_a_folder(self):
        target = self.random.choice([self.root, *(model.folder for model in self.seeds)])
        (link := self._place()).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)

    def add_shared_config(self):
        sources = [model.folder for model in self.seeds if self._is_plain(model)]
        if (config := self.random.choice(sources) / "config.json").exists():
            folder = plant(self._place(), seed := next(self._names), self._maybe(), config=False)
            self.random.choice([os.symlink, _hard_link])(config, folder / "config.json")
            self._note(folder, seed)

    def add_repo(self):
        name, seed, links, sharded = next(self._names), self.random.choice([101, 102]), self._maybe(0.7), self._maybe()
        for commit in "ab"[: self.random.randint(1, 2)]:
            seed += self._maybe(0.3)
            self._note(cached(self.root / "hub", name, seed, commit, links, sharded=sharded), seed)

    def add_published(self):
        download, seed = self.root.parent / "download", next(self._names)
        ptwm_hf.compress_checkpoint(self._outside(seed), download)
        self.saved.add(self._note(into_cache(self.root / "hub", seed, download, links=self._maybe()), seed))

    def add_repos_that_share_blobs(self):
        names, sharded = [next(self._names) for _ in range(2)], self._maybe()
        caches = [self.root / "hub", self.root / self.random.choice(["hub", "hub", "second hub"])]
        first, second = (cached(cache, name, 101, sharded=sharded) for cache, name in zip(caches, names, strict=True))
        own, other = second.parents[1] / "blobs", first.parents[1] / "blobs"
        how = self.random.choice(["folder", "far folder", "each blob", "each file"])
        for file in second.iterdir() if how.startswith("each") else ():
            name = own / Path(os.readlink(file)).name if how == "each blob" else file
            target = other / Path(os.readlink(file)).name
            name.unlink(), name.symlink_to(target)
        if how == "far folder":
            other.symlink_to(other.rename(self.random.choice([self.root, self.root.parent]) / f"disk {names[0]}"))
        if how.endswith("folder"):
            shutil.rmtree(own), own.symlink_to(other)
        self._note(first, 101), self._note(second, 101)

    # The commands.

    def in_place(self, path=None, base=None):
        if path is None:
            model = self.random.choice(list(self.seeds))
            files = sorted(file for file in model.folder.glob("model*") if not file.is_dir())
            paths = [self.root, self.root, self.root, model.folder, model.folder.parent, *files[:1], *files[-1:]]
            path = self.random.choice([path for path in paths if path.is_relative_to(self.root)])
            base = self._base() if self._maybe(0.3) and not self._holds_cache(path) else None
        recipe = self.random.choice([Recipe(), Recipe(), Recipe("rans"), *[None] * (0 if base else 2)])
        text = f"{recipe.method if recipe else 'undo'} {path} --in-place, base {base}"
        return Command(
            text, lambda: list(Conversion(Location(str(path), None, base and str(base)), recipe)), path, None, base
        )

    def save(self):
        folder, seed = self.random.choice([self.root, *(model.folder for model in self._local())]), next(self._names)
        base = self._base() if self._maybe(0.4) else None
        config = PtwmConfig(base_model=base) if base or self._maybe(0.7) else False
        if self._maybe():
            model, size = tiny(seed), self._shard_size()
            work = lambda: model.save_pretrained(folder, compress=config, max_shard_size=size)  # noqa: E731
        else:
            source, convert = (
                self._outside(seed),
                ptwm_hf.compress_checkpoint if config else ptwm_hf.decompress_checkpoint,
            )
            work = lambda: convert(source, folder, *[config] * bool(config))  # noqa: E731
        return Command(f"save {seed} to {folder}, compressed {bool(config)}, base {base}", work, folder, seed, base)

    def play(self):
        """One command, or two at once."""
        kind = self.random.choice(["alone", "alone", "killed", "killed", "two", "two", "two, killed", "mutual"])
        pick = lambda: self.save() if self._maybe(0.3) else self.in_place()  # noqa: E731
        bases = self._free_models() if kind == "mutual" and self._is_settled else []
        if kind == "mutual" and len(bases) > 1:
            first, second = self.random.sample(bases, 2)
            commands = [self.in_place(first, second), self.in_place(second, first)]
        else:
            commands = [pick() for _ in range(2 if kind.startswith("two") else 1)]
        limit = self.random.choice([25, 60, 150]) if "killed" in kind or (kind == "mutual" and self._maybe(0.3)) else 0
        kills = [self.random.randrange(limit) if limit and self._maybe(0.8) else None for _ in commands]
        self.log += [f"{kind}: {command.text}, kill {kill}" for command, kill in zip(commands, kills, strict=True)]
        if self._is_settled:
            self._needed = collections.defaultdict(set, {model: self._needs(model) for model in self.seeds})
        if kind == "alone":
            codes = [self._run_here(commands[0])]
        else:
            refusals = (PtwmError, OSError) if len(commands) > 1 or not self._is_settled else PtwmError
            codes = interleaved([command.run for command in commands], kills, self.random, refusals)
        self.log.append(f"exit codes {codes}")
        self.counts.update(commands=len(commands), kills=codes.count(KILLED), pairs=len(commands) - 1)
        self.counts.update(refusals=codes.count(REFUSED))
        self._expect(commands, codes)
        # Now and then, the next command meets whatever a kill has left.
        self._is_settled = KILLED not in codes or any(c.seed for c in commands) or self._maybe(0.6)
        if self._is_settled:
            self.check()

    # What must hold.

    def check(self):
        for model in list(self.seeds):
            staging.recover_for_reading(model.folder)
        for model, possible in list(self.seeds.items()):
            try:
                found = stores.read(*model)
            except (PtwmError, OSError) as error:
                is_too_deep = "the length of the chain" in str(error) and TOO_DEEP in possible
                assert ANYTHING in possible or is_too_deep, f"{model} no longer loads: {error}"
                del self.seeds[model]
                continue
            numbers = [seed for seed in possible if isinstance(seed, int)]
            if seeds := {seed for seed in numbers if all_same(found, stores.weights(seed))}:
                self.seeds[model] = seeds
                self.counts["loads"] += 1
                if self._is_plain(model):
                    self.saved.discard(model)
            else:
                assert ANYTHING in possible, f"{model} has other weights than {possible}"
                del self.seeds[model]
        if whole := [model for model in self.seeds if (model.folder / "config.json").exists()]:
            model = self.random.choice(whole)
            loaded = Tiny.from_pretrained(model.folder, variant=model.variant, dtype="bfloat16")
            assert all_same(loaded.state_dict(), stores.read(*model))

    def _run_here(self, command):
        before = {model: self._looks(model) for model in self.seeds} if self._is_settled else {}
        try:
            outcomes = command.run()
        except PtwmError as error:
            self.log.append(f"refused: {error}")
            assert all(self._looks(model) == looks for model, looks in before.items()), "a refusal changed a model"
            return REFUSED
        if command.seed is None:
            self.log += [f"{outcome.name}: {outcome.skipped + outcome.failures}" for outcome in outcomes]
            self._check_reports(command, outcomes, before)
        return 0

    def _check_reports(self, command, outcomes, before):
        left = {outcome.name for outcome in outcomes if not outcome.is_changed}
        self.counts.update(left=sum(bool(outcome.skipped or outcome.failures) for outcome in outcomes))
        self.counts.update(converted=len(outcomes) - len(left))
        for model, (files, config) in before.items():
            if not model.folder.is_relative_to(command.path):
                continue
            now = self._looks(model)
            if self._name_in_report(model, command.path) in left:
                assert now == (files, config), f"{model} was reported as left, but has changed"
            if model in self.saved and model.folder != command.path and not self._holds_only(command.path, model):
                assert now[0] == files, f"{model} was saved compressed, and was not named"
            if now[0] == files and self._is_plain(model) and b"ptwm" not in config:
                assert now[1] == config, f"the config of {model} has changed, though its weights were left"
            if now[0] != files and config:
                variants = [other for other in self.seeds if other.folder == model.folder]
                assert is_guarded(model.folder) or all(map(self._is_plain, variants)), f"{model} has no guard"

    def _expect(self, commands, codes):
        """Widen what each model may be, only where the manual allows it: outside the path that a command is given."""
        for command, code in zip(commands, codes, strict=True):
            if command.seed and code != REFUSED:
                target, is_certain = Model(command.path), code == 0 and len(commands) == 1
                self.seeds[target] = {command.seed} | (set() if is_certain else self.seeds.get(target, {ANYTHING}))
                self.saved.discard(target)
        for _ in commands:  # twice, since the base of one may have become a difference through the other
            for command in (command for command in commands if command.base):
                for model in (model for model in self.seeds if self._is_in(model, command.path)):
                    self._needed[model] |= {command.base, *self._needed[Model(command.base)]}
            for model in self.seeds:
                self._needed[model] |= {far for near in self._needed[model] for far in self._needed[Model(near)]}
        for command, code in zip(commands, codes, strict=True):
            for model in (model for model in self.seeds if code != REFUSED and not self._is_in(model, command.path)):
                is_needed = command.path in self._needed[model]
                if is_needed if command.seed else self._has_brittle_links(model, command.path):
                    self.seeds[model].add(ANYTHING)
                elif command.base:
                    self.seeds[model].add(TOO_DEEP)

    def _has_brittle_links(self, model, path):
        """Whether it leads under `path` by links that cannot follow: straight to a blob, or to some files of a set."""
        folders = {model.folder, *self._needed[model]}
        if folders & self.patchworks and any(self._is_in(Model(folder), path) for folder in folders):
            return True
        is_across_caches = any("second hub" in str(folder) for folder in folders)
        return self._holds_cache(path) and (is_across_caches or bool(folders & self.blob_links))

    def _is_in(self, model, path):
        return model.folder.is_relative_to(path) or (path.parent == model.folder and path.name.startswith("model"))

    # Looking at models, without the product's help.

    def _needs(self, model, depth=0):
        """The other folders that its files and bases lead through."""
        found = set()
        with contextlib.suppress(OSError, ValueError):
            for file in (*stores.weight_files(*model), model.folder / "config.json"):
                step = file
                while step.is_symlink():
                    found.add((step := step.parent / os.readlink(step)).parent.resolve())
                if file.suffix == ".safetensors" and (base := self._base_of(file)) and depth < 10:
                    variant = "v" if base["weights"] == "model.v" else None
                    found |= {Path(base["path"]).resolve(), *self._needs(Model(Path(base["path"]), variant), depth + 1)}
        return found

    def _base_of(self, file):
        metadata = split(file.read_bytes())[0].get("__metadata__", {})
        return json.loads(metadata.get("ptwm_hf_manifest", "{}")).get("base")

    def _looks(self, model):
        files = stores.weight_files(*model)
        config = (model.folder / "config.json").read_bytes() if (model.folder / "config.json").exists() else b""
        return [(file.name, file.is_symlink(), file.read_bytes(), file.stat().st_mtime_ns) for file in files], config

    def _is_plain(self, model):
        return not any(map(is_compressed, stores.weight_files(*model)))

    def _name_in_report(self, model, path):
        if model.folder.parent.name == "snapshots":
            return model.folder.parents[1].name.removeprefix("models--").replace("--", "/")
        return str(path) if model.folder == path else model.folder.relative_to(path).as_posix()

    def _holds_only(self, path, model):
        return model.folder.parent.name == "snapshots" and path == model.folder.parent

    def _holds_cache(self, path):
        return "hub" in str(path.relative_to(self.root)) or (path == self.root and (path / "hub").exists())

    def _free_models(self):
        """The folders of plain models that are not in a cache and hold no links, so that `--in-place` may take them."""
        folders = [model.folder for model in self._local() if not model.variant and self._is_plain(model)]
        return [
            folder
            for folder in folders
            if folder != self.root
            and all(path.lstat().st_nlink == 1 and not path.is_symlink() for path in folder.glob("*.*"))
        ]

    def _local(self):
        return [model for model in self.seeds if model.folder.parent.name != "snapshots"]

    def _base(self):
        models = [model for model in self.seeds if not model.variant and model.folder not in self.blob_links]
        return self.random.choice(models).folder

    def _place(self):
        parents = [self.root, self.root, self.root / "group", *(model.folder for model in self._local())]
        return self.random.choice(parents) / f"m{next(self._names)}"

    def _outside(self, seed):
        return plant(self.root.parent / f"source {seed}", seed, self._maybe())

    def _note(self, folder, seed, variant=None):
        self.seeds[model := Model(folder, variant)] = {seed}
        return model

    def _shard_size(self):
        return self.random.choice(["5KB", "1GB"])

    def _maybe(self, chance=0.5):
        return self.random.random() < chance


def _relative_link(file, link):
    os.symlink(os.path.relpath(file, link.parent), link)


def _hard_link(file, link):
    os.link(file.resolve(), link)


def _link_to_the_end(file, link):
    os.symlink(file.resolve(), link)


def _end(folder):
    return stores.weight_files(folder)[0].resolve()


def explore(folder, seed, steps):
    """Grow the forest `seed` in `folder`, and play `steps` times. Returns counts of what happened."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        forest = Forest(folder.resolve() / "forest", seed)
        try:
            forest.check()
            for _ in range(steps):
                if any(not model.variant and model.folder not in forest.blob_links for model in forest.seeds):
                    forest.play()
            forest.check()
        except BaseException as error:
            error.add_note("\n".join(forest.log))
            raise
    return forest.counts
