"""Loads a tokenizer and its chat template, from whichever files they were published as."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext

from shardline_router.checkpoint.config import known_config, read_config
from shardline_router.checkpoint.gguf.repository import GgufRepository, open_model
from shardline_router.checkpoint.gguf.tokenizer import tokenizer_of
from shardline_router.checkpoint.remote_code import fetch_code
from shardline_router.checkpoint.repository import Repository
from shardline_router.checkpoint.values import retyped
from shardline_router.errors import StartError, first_line
from shardline_router.settings import RouterSettings

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
_OLDER_VOCABULARIES = ["tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "vocab.txt"]
_TEXTS = [*_FILES, "vocab.json", "merges.txt", "vocab.txt"]
_OPTIONS = {"add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "model_max_length"}


def find_tokenizer(settings: RouterSettings, model: Repository) -> Repository:
    """--revision is the model's, so it does not apply to another repository."""
    name, revision = settings.tokenizer or settings.model, settings.tokenizer_revision
    if name == settings.model and not revision:
        return model
    try:
        return open_model(name, revision)
    except StartError as error:
        fault = str(error).replace("(--revision)", "(--tokenizer-revision)")
        raise StartError(f"--tokenizer: {fault}") from None


def load_tokenizer(repository: Repository, settings: RouterSettings) -> Any:
    """Returns one of transformers' tokenizers that has a `tokenizers` back end."""
    repository.fetch(*_FILES)
    if not repository.has("tokenizer.json"):
        repository.fetch(*_OLDER_VOCABULARIES)
    try:
        tokenizer = _build(repository, settings.trust_remote_code)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(f"{type(tokenizer).__name__} has no `tokenizers` back end")
        # With no files to read, transformers makes up an empty tokenizer.
        if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.all_special_ids):
            raise FileNotFoundError("it has no tokenizer.json, tokenizer.model or vocab.json")
    except StartError:
        raise
    except Exception as error:
        raise StartError(
            f"cannot load the tokenizer of {repository.name} (--tokenizer names another): "
            f"{first_line(error)}"
        ) from None
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    elif not tokenizer.chat_template:  # An older multimodal model has it among its processor's.
        tokenizer.chat_template = repository.read_json("chat_template.json").get("chat_template")
    return tokenizer


@contextmanager
def _without_byte_order_marks(repository: Repository) -> Iterator[Path]:
    """A likeness of the folder. Transformers refuses an editor's mark, or puts it in prompts."""
    with tempfile.TemporaryDirectory(prefix="shardline") as likeness:
        texts = [path for pattern in _TEXTS for path in repository.folder.glob(pattern)]
        for path in texts:
            copy = Path(likeness, path.relative_to(repository.folder))
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(_read_text(path), "utf-8")
        for name, read in ("config.json", read_config), ("tokenizer_config.json", _read_options):
            if repository.has(name):
                Path(likeness, name).write_text(json.dumps(read(repository)))
        for path in repository.folder.iterdir():
            if not (link := Path(likeness, path.name)).exists():
                link.symlink_to(path)
        yield Path(likeness)


def _read_options(repository: Repository) -> dict[str, Any]:
    """Its other fields hold tokens, which may well read "0" or "true"."""
    given = repository.read_json("tokenizer_config.json")
    return given | retyped({name: given[name] for name in given.keys() & _OPTIONS})


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UnicodeError(f"{path.name} is not UTF-8 text: {error}") from None


def _build(repository: Repository, trust_remote_code: bool) -> Any:
    import transformers

    if isinstance(repository, GgufRepository):
        return tokenizer_of(repository.metadata)
    given = _read_options(repository)
    kind = given.get("tokenizer_class") or ""
    reference = _own_class(given.get("auto_map"))
    # InternLM2's own code is for transformers 4, and only wraps its SentencePiece model.
    if kind.startswith("InternLM2") or (not reference and _is_sentencepiece(repository, given)):
        # This class ranks merges by score, as SentencePiece does. Llama's ranks them by id, and
        # so splits runs of spaces wrongly. It also gives added tokens the ids that they claim.
        with _without_byte_order_marks(repository) as folder:
            add_bos = given.get("add_bos_token", True)
            return transformers.TokenizersBackend.from_pretrained(folder, add_bos_token=add_bos)
    # Left to itself, transformers would put a class of its own in place of one that it lacks.
    if reference and (trust_remote_code or not hasattr(transformers, kind)):
        fetch_code(repository, reference, trust_remote_code)
    # The model's type picks the class where none is named, and that takes no code to read.
    raw, config = read_config(repository), transformers.PreTrainedConfig()
    if raw.get("model_type") in transformers.CONFIG_MAPPING:
        config = known_config(raw)
    with _without_byte_order_marks(repository) as folder:
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )


def _is_sentencepiece(repository: Repository, given: dict[str, Any]) -> bool:
    """Whether a tokenizer.model, as it is, says all there is to say about splitting text."""
    return (
        repository.has("tokenizer.model")
        and not repository.has("tokenizer.json")
        and (given.get("tokenizer_class") or "Llama").startswith(("Llama", "Gemma"))
        and given.get("add_prefix_space") is not False
    )


def _own_class(auto_map: Any) -> str | None:
    """Older files have just the pair."""
    pair = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    slow, fast = pair or (None, None)
    return fast or slow or None


def _read_template(given: str) -> str:
    try:
        template = given if "{{" in given else _read_text(Path(given).expanduser())
        jinja2.Environment(extensions=[jinja2.ext.loopcontrols]).parse(
            re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)  # transformers' own tag
        )
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        raise StartError(
            f"--chat-template is not a Jinja template, or a file of one: {error}"
        ) from None
    return template
