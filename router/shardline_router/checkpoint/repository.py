"""The small files of a model, a tokenizer or an adapter, in a folder or on Hugging Face."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import is_offline_mode, snapshot_download

from shardline_router.errors import StartError, first_line


class Repository:
    """Downloads only the files that are asked for, and all from one commit."""

    gguf_files: Sequence[str] = ()

    def __init__(self, name: str, config: str, revision: str | None = None) -> None:
        """Fetching the first file, `config`, settles the commit."""
        local = as_path(name)
        self.name = name
        self._is_local = local.is_dir()
        self.folder = local.absolute() if self._is_local else download(name, revision, [config])
        self.source = str(self.folder) if self._is_local else name

    def fetch(self, *files: str) -> None:
        if not self._is_local:
            download(self.name, self.folder.name, list(files))

    def revision(self, config_json: str) -> str:
        """A folder has no commit, so its config stands in for one."""
        digest = hashlib.sha256(config_json.encode()).hexdigest()[:40]
        return digest if self._is_local else self.folder.name

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def where(self, file: str) -> str:
        return str(self.folder / file)

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / file
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, TypeError, ValueError) as error:
            raise StartError(f"cannot read {path}: {error}") from None


def as_path(name: str) -> Path:
    """One that can be looked for, though there may be nothing there."""
    try:
        (path := Path(name).expanduser()).exists()
    except (OSError, RuntimeError) as error:
        raise StartError(f"cannot look for {name!r:.300}: {error!s:.300}") from None
    return path


def download(name: str, revision: str | None, files: list[str]) -> Path:
    with explaining_the_hub(name, revision):
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))


@contextmanager
def explaining_the_hub(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise StartError(
            f"{name} is a gated model: accept its terms at https://huggingface.co/{name}, "
            "then set HF_TOKEN to a token of that account"
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise StartError(f"{name} has no revision {revision!r} (--revision)") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise StartError(
            f"{name!r} is neither a folder nor a model on Hugging Face; if it is private, "
            "set HF_TOKEN"
        ) from None
    except Exception as error:
        cause = f"downloading it failed: {first_line(error)}"
        if is_offline_mode():
            cause = "the cache lacks files that it needs (HF_HUB_OFFLINE is set)"
        raise StartError(f"{name!r} is not a folder, and {cause}") from None
