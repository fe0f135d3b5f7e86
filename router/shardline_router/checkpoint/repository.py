"""The small files of a model, a tokenizer or an adapter, in a folder or on Hugging Face."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import is_offline_mode, snapshot_download

from shardline_router.checkpoint.values import retyped
from shardline_router.errors import StartError, first_line

_PROXIES = "http_proxy", "https_proxy", "all_proxy"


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
            fields = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError, RecursionError) as error:
            raise StartError(f"cannot read {path}: {error}") from None
        if not isinstance(fields, dict):
            raise StartError(f"cannot read {path}: it holds {fields!r:.80}, not a JSON object")
        return fields

    def read_settings(self, file: str) -> dict[str, Any]:
        """For a file that people edit, whose numbers and booleans may be in quotes."""
        return retyped(self.read_json(file))


def as_path(name: str) -> Path:
    """One that can be looked for, though there may be nothing there."""
    try:
        (path := Path(name).expanduser()).exists()
    except (OSError, RuntimeError) as error:
        raise StartError(f"cannot look for {name!r:.300}: {error!s:.300}") from None
    return path


def download(name: str, revision: str | None, files: list[str]) -> Path:
    with explaining_the_hub(name, revision):
        # Left to find that it is offline, the library first builds a client, which a proxy in the
        # environment can make it fail to do.
        folder = snapshot_download(
            name, revision=revision, allow_patterns=files, local_files_only=is_offline_mode()
        )
        return Path(folder)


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
        raise StartError(f"{name!r} is not a folder, and {_why_not_downloaded(error)}") from None


def _why_not_downloaded(error: Exception) -> str:
    if is_offline_mode():
        return "the cache lacks files that it needs (HF_HUB_OFFLINE is set)"
    cause = f"downloading it failed: {first_line(error).rstrip('.')}"
    # Only their names, since a proxy's address may hold a password.
    proxies = [name for name, value in os.environ.items() if value and name.lower() in _PROXIES]
    if proxies and not isinstance(error, hub_errors.HfHubHTTPError):
        cause += (
            f". Check the proxy in {' and '.join(sorted(proxies))}, "
            "or set HF_HUB_OFFLINE=1 if the model is in the cache"
        )
    return cause
