"""Finds a GGUF model's files, and reads parts of them. The router downloads none of them whole."""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import get_session, hf_hub_url, list_repo_files
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from shardline_protos.gguf_header import GgufError, Header, read_header
from shardline_router.checkpoint.repository import explaining_the_hub
from shardline_router.errors import StartError

_PART = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)
_LIKELY_HEADER_BYTES, _MOST_HEADER_BYTES = (1 << 20, 16 << 20), 64 << 20


@dataclass
class GgufFile:
    folder: Path  # on the hub, its commit's in the cache
    name: str
    repository: str | None  # on the hub

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def header(self) -> Header:
        if self.path.is_file() or not self.repository:
            return read_header(self.path, str(self.path))
        for size in _LIKELY_HEADER_BYTES:
            with suppress(GgufError):
                return self._header_within(size)
        return self._header_within(_MOST_HEADER_BYTES)

    def read(self, start: int, size: int) -> bytes:
        if not self.path.is_file():
            return self._request(start, size)[0]
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def _header_within(self, size: int) -> Header:
        """The library wants a whole file, so the rest of this one is a hole."""
        (start, total), title = self._request(0, size), f"{self.repository}:{self.name}"
        with tempfile.NamedTemporaryFile(prefix="shardline") as likeness:
            likeness.write(start)
            likeness.truncate(total)
            header = read_header(Path(likeness.name), title)
        if header.bytes > size:
            raise GgufError(f"{title} is damaged: its header is over {size >> 20} MiB")
        return header

    def _request(self, start: int, size: int) -> tuple[bytes, int]:
        """Those bytes, and the size of the file."""
        assert self.repository
        url = hf_hub_url(self.repository, self.name, revision=self.folder.name)
        headers = build_hf_headers(headers={"Range": f"bytes={start}-{start + size - 1}"})
        with explaining_the_hub(self.repository, self.folder.name):
            answer = get_session().get(url, headers=headers, follow_redirects=True, timeout=60)
            hf_raise_for_status(answer)
            return answer.content, int(answer.headers["Content-Range"].rpartition("/")[2])


def parts_of(file: str) -> list[str]:
    if not (part := _PART.fullmatch(file)):
        return [file]
    return [f"{part[1]}{n:05}{part[2]}" for n in range(1, max(int(part[3]), 1) + 1)]


def find(folder: Path, repository: str | None, tag: str) -> str:
    """The file that is the tag, or else the plainest whose name ends in it, in any case."""
    files = [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]
    if repository:
        with suppress(Exception):  # While the hub is away, the cache must do.
            files = list_repo_files(repository, revision=folder.name)
    models = {parts_of(f)[0] for f in files if f.endswith(".gguf") and "mmproj" not in f}
    if (named := parts_of(tag)[0]) in models:
        return named
    ending = re.sub("(?i)^f(?=16|32)", "fp?", re.escape(tag))
    pattern = re.compile(rf"(.*[-._/])?{ending}(-\d{{5}}-of-\d{{5}})?\.gguf", re.IGNORECASE)
    found = sorted(filter(pattern.fullmatch, models), key=lambda file: (len(file), file))
    # One model may come whole and in parts, or also in a variant such as UD-Q4_K_M.
    if len({re.sub(r"(?i).*/|UD-|-\d{5}-of-\d{5}", "", file) for file in found}) == 1:
        return min(found, key=lambda file: "UD-" in file)
    raise StartError(
        f"{repository or folder} has {len(found) or 'no'} GGUF files for {tag}; after the colon, "
        f"name one of these: {', '.join(sorted(found or models)) or 'it has none':.2000}"
    )
