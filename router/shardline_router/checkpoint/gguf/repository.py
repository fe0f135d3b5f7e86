"""Finds a GGUF model's files, and presents their metadata as a repository's small files."""

import hashlib
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files

from shardline_router.checkpoint.repository import Repository, download
from shardline_router.errors import StartError

_PART = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)
_NARROWER_TYPES = re.compile(r"\b(IQ\d|TQ\d|Q[123]_)\w*", re.IGNORECASE)
_PROJECTORS = "*mmproj*"  # for images


def is_gguf(model: str) -> bool:
    """A file, or `repository:tag`."""
    path = Path(model).expanduser()
    tagged = re.fullmatch(r"[^:]+:[\w./-]+", model)
    return not path.is_dir() and bool(path.is_file() or path.suffix.lower() == ".gguf" or tagged)


class GgufRepository(Repository):
    """Other files beside it are ignored: they may be another model's."""

    def __init__(self, name: str, revision: str | None) -> None:
        from shardline_protos.gguf_header import GgufError, Header, read_header, unsupported
        from shardline_router.checkpoint.gguf.config import config_of, generation_config_of

        self.name, path = name, Path(name).expanduser().absolute()
        try:
            if path.is_file() or ":" not in path.name:
                self.folder, self._is_local, first = path.parent, True, path.name
            else:
                name, _, tag = name.rpartition(":")
                if narrow := _NARROWER_TYPES.search(tag):
                    raise unsupported(self.name, narrow[0].upper())
                self._is_local = Path(name).expanduser().is_dir()
                self.folder, first = _find(name, tag, revision)
            self.source = str(self.folder) if self._is_local else name
            self.gguf_files = _parts_of(first)
            paths = [self.folder / file for file in self.gguf_files]
            headers = [read_header(path, str(path)) for path in paths]
        except GgufError as error:
            raise StartError(str(error)) from None

        self.metadata = headers[0].metadata
        if (parts := self.metadata.get("split.count") or 1) != len(paths):
            raise StartError(
                f"{paths[0]} is one of {parts} parts, so their names must end as in "
                f"-00001-of-{parts:05}.gguf"
            )
        holders = {name: path for path, h in zip(paths, headers, strict=True) for name in h.tensors}
        tensors = {name: info for header in headers for name, info in header.tensors.items()}
        self._files = {
            "config.json": config_of(Header(self.metadata, tensors), holders, self.name),
            "generation_config.json": generation_config_of(self.metadata),
        }

    def fetch(self, *files: str) -> None:
        pass

    def revision(self, config_json: str) -> str:
        both = f"{self.gguf_files} {config_json}".encode()
        return hashlib.sha256(both).hexdigest()[:40] if self._is_local else self.folder.name

    def has(self, file: str) -> bool:
        return file in self._files

    def read_json(self, file: str) -> dict[str, Any]:
        return self._files.get(file, {})

    def where(self, file: str) -> str:
        return f"the metadata of {self.name}"


def _parts_of(file: str) -> list[str]:
    if not (part := _PART.fullmatch(file)):
        return [file]
    return [f"{part[1]}{n:05}{part[2]}" for n in range(1, max(int(part[3]), 1) + 1)]


def _find(name: str, tag: str, revision: str | None) -> tuple[Path, str]:
    """Its folder, and the file there whose name ends in the tag, in any case, or is the tag."""
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", tag)
    letters = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in stem)
    patterns = [
        f"{start}{letters}{end}.gguf"
        for start in (["", "*[-._/]"] if stem == tag else [""])
        for end in ("", "-?????-of-?????")
    ]
    folder = Path(name).expanduser().absolute()
    if not (is_local := folder.is_dir()):
        folder = download(name, revision, patterns, ignoring=[_PROJECTORS])
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
    found = {
        _parts_of(file)[0]
        for file in files
        if any(fnmatchcase(file, each) for each in patterns) and not fnmatchcase(file, _PROJECTORS)
    }
    if len(found) == 1:
        return folder, found.pop()
    if not (found or is_local):
        with suppress(Exception):  # It is only for the message.
            files = [f for f in list_repo_files(name, revision=revision) if f.endswith(".gguf")]
    raise StartError(
        f"{name} has {len(found) or 'no'} GGUF files for {tag}; after the colon, name one of "
        f"these: {', '.join(sorted(found) or files) or 'it has none':.2000}"
    )
