"""Opens a model's weight files, and makes sure that they are the ones which have been served.

Files are read through descriptors that are held open, so renaming, replacing or deleting them
changes nothing. Overwriting one in place does, and a digest of its bytes shows that.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from shardline_protos import wire_pb2 as wire
from shardline_shard.errors import StartError
from shardline_shard.holdings import Holdings, describe, path_of
from shardline_shard.weights.files import Repository, weight_files

_READ_AT_ONCE = 1 << 18
_MOST_READERS = 8
DRAFTER = -1  # in place of an adapter's number


class WeightFile(NamedTuple):
    name: Path  # for messages
    path: Path  # to read
    digest: str = ""


class WeightFiles:
    def __init__(
        self,
        spec: wire.Model,
        holdings: Holdings,
        dummy: bool,
        on_progress: Callable[[float], None],
    ) -> None:
        self._holdings, self._on_progress = holdings, on_progress
        everything: list[Repository] = [spec, *spec.adapters]
        self._repositories = dict([*enumerate(everything)][dummy:])
        if spec.drafter.HasField("model") and not dummy:
            self._repositories[DRAFTER] = spec.drafter.model
        ours = {(n, each.source, each.revision) for n, each in self._repositories.items()}
        held = [held.file for held in holdings.weights]
        ggufs = [file.name for file in held if file.name.lower().endswith(".gguf")]
        theirs = {(file.adapter, file.source, file.revision) for file in held}
        our_ggufs = [] if dummy else [*spec.gguf_files, *spec.drafter.model.gguf_files]
        if not spec.files and (theirs != ours or ggufs != our_ggufs):
            holdings.hold_weights(held := [])  # They are another model's.
        self._served = [file for file in spec.files or held if file.adapter in self._repositories]

    def open(self) -> None:
        """Goes by a repository's names only if its held files have changed, or it has none."""
        files: list[wire.OpenFile] = []
        opened: list[wire.OpenFile] = []
        try:
            for number, repository in self._repositories.items():
                known = [file for file in self._served if file.adapter == number]
                held = [each for each in self._holdings.weights if each.file.adapter == number]
                if held and [each.file for each in held] == known and not self._changed(held):
                    files += held
                    continue
                names = [file.name for file in known]
                for name, path in weight_files(repository, self._on_progress, names).items():
                    opened.append(file := _open(path))
                    files.append(file)
                    file.file.adapter, file.file.name = number, name
                    file.file.source, file.file.revision = repository.source, repository.revision
            pinned = {
                file.adapter for file in self._served
            }  # A reload pins all but the base model.
            for each, digest in zip(opened, self._digests(opened), strict=True):
                each.file.digest = digest
                if each.file.adapter in pinned and each.file not in self._served:
                    raise _refusal(each.file)
        except BaseException:
            for each in opened:
                os.close(each.fd)
            raise
        self._served = [each.file for each in files]
        self._holdings.hold_weights(files)

    def of(self, adapter: int) -> list[WeightFile]:
        return [
            WeightFile(Path(held.file.source, held.file.name), path_of(held), held.file.digest)
            for held in self._holdings.weights
            if held.file.adapter == adapter
        ]

    def check(self) -> None:
        """That none was written to while it was being read."""
        if changed := self._changed(self._holdings.weights):
            raise _refusal(changed[0].file)

    def _changed(self, files: Sequence[wire.OpenFile]) -> list[wire.OpenFile]:
        touched = [(each, now) for each in files if (now := _version(each.fd)) != each.version]
        changed = []
        digests = self._digests([each for each, _ in touched])
        for (each, version), digest in zip(touched, digests, strict=True):
            if digest == each.file.digest:
                each.version = version
            else:
                changed.append(each)
        return changed

    def _digests(self, files: Sequence[wire.OpenFile]) -> list[str]:
        with ThreadPoolExecutor(_MOST_READERS) as readers:
            return [*readers.map(partial(_digest, tick=partial(self._on_progress, 0)), files)]


def named(model: wire.Model) -> wire.Model:
    """Without its configs and files: just what a router tells it from other models by."""
    (short := wire.Model()).CopyFrom(model)
    short.ClearField("files")
    for repository in (short, *short.adapters):
        repository.ClearField("config_json")
    if short.drafter.HasField("model"):
        short.drafter.model.ClearField("config_json")
    return short


def _open(path: Path) -> wire.OpenFile:
    try:
        file = describe(os.open(path, os.O_RDONLY))
    except OSError as error:
        raise StartError(f"the weight file {path} is unreadable or damaged: {error}") from None
    file.version = _version(file.fd)
    return file


def _version(fd: int) -> str:
    status = os.fstat(fd)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(file: wire.OpenFile, tick: Callable[[], None]) -> str:
    """Empty if it cannot be read, as when a network file system has lost it."""
    digest, offset = xxhash.xxh3_128(), 0
    try:
        while chunk := os.pread(file.fd, _READ_AT_ONCE, offset):
            digest.update(chunk)
            offset += len(chunk)
            tick()
    except OSError:
        return ""
    return digest.hexdigest()


def _refusal(file: wire.WeightFile) -> StartError:
    return StartError(
        f"the weight file {Path(file.source, file.name)} has changed since it was first served, "
        "and its old contents are gone. Put them back, or to change weights, use `shardline "
        "reload` or restart the router and every shard together"
    )
