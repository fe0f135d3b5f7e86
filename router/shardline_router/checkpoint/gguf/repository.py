"""A GGUF model's metadata, presented as a repository's small files."""

import hashlib
import re
from typing import Any

from shardline_router.checkpoint.repository import Repository, as_path, download
from shardline_router.errors import StartError

_NARROWER_TYPES = re.compile(r"\b(IQ\d|TQ\d|Q[123]_)\w*", re.IGNORECASE)


def open_model(name: str, revision: str | None = None) -> Repository:
    """A GGUF model is a file, or `repository:tag`."""
    path = as_path(name)
    if path.is_file() and path.suffix in (".safetensors", ".bin", ".json"):
        raise StartError(f"{name} is one file of a model; name its folder")
    is_gguf = (
        path.is_file() or path.suffix.lower() == ".gguf" or re.fullmatch(r"[^:]+:[\w./-]+", name)
    )
    if is_gguf and not path.is_dir():
        return GgufRepository(name, revision)
    return Repository(name, "config.json", revision)


class GgufRepository(Repository):
    """Other files beside it are ignored: they may be another model's."""

    def __init__(self, name: str, revision: str | None) -> None:
        from shardline_protos.gguf_header import GgufError, unsupported
        from shardline_router.checkpoint.gguf.config import (
            check_types,
            config_of,
            generation_config_of,
        )
        from shardline_router.checkpoint.gguf.files import GgufFile, find, parts_of

        self.name, path, hub = name, as_path(name).absolute(), None
        try:
            if path.is_file():
                self.folder, first = path.parent, path.name
            elif ":" not in name:
                raise StartError(
                    f"there is no file {path}; on Hugging Face, write org/model:file.gguf"
                )
            else:
                name, _, tag = name.rpartition(":")
                if narrow := _NARROWER_TYPES.search(tag):
                    raise unsupported(self.name, narrow[0].upper())
                self.folder = as_path(name).absolute()
                if not self.folder.is_dir():  # Fetching a file that all have settles the commit.
                    self.folder, hub = download(name, revision, [".gitattributes"]), name
                first = find(self.folder, hub, tag)
            self.source, self._is_local = hub or str(self.folder), not hub
            self.gguf_files = parts_of(first)
            files = [GgufFile(self.folder, file, hub) for file in self.gguf_files]
            headers = [file.header() for file in files]
        except GgufError as error:
            raise StartError(str(error)) from None

        self.metadata = headers[0].metadata
        check_types(self.metadata, self.name)
        if (parts := self.metadata.get("split.count") or 1) != len(files):
            raise StartError(
                f"{files[0].path} is one of {parts} parts, so their names must end as in "
                f"-00001-of-{parts:05}.gguf"
            )
        holders = {name: f for f, h in zip(files, headers, strict=True) for name in h.tensors}
        tensors = {name: info for header in headers for name, info in header.tensors.items()}
        self._files = {
            "config.json": config_of(headers[0]._replace(tensors=tensors), holders, self.name),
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
