"""Any command line or config file of vLLM's gives settings, or an error that shows no key."""

import json
import os

import pytest
import yaml
from click import UsageError

from shardline.cli.vllm import translate
from shardline.launcher.children import SETTINGS_VARIABLE, environment
from shardline.settings import ServeSettings
from shardline.vllm import translation
from shardline.vllm.flags import FLAGS, OBJECTS, SHORT
from tests.fuzz.mutator import TEXTS

KEY = "sk-marmalade"
VALID = {
    "tensor-parallel-size": 2,
    "data-parallel-size": 2,
    "enable-expert-parallel": True,
    "max-model-len": "32k",
    "max-num-seqs": 128,
    "num-gpu-blocks-override": 100,
    "gpu-memory-utilization": 0.5,
    "dtype": "half",
    "download-dir": "cache",
    "served-model-name": ["a", "b"],
    "lora-modules": ["x=y", {"name": "z", "path": "w"}],
    "rope-theta": 1e6,
    "rope-scaling": {"rope_type": "yarn", "factor": 4.0},
    "hf-overrides": {"text_config": {"sliding_window": None}},
    "speculative-config": {"method": "ngram", "num_speculative_tokens": 2},
    "structured-outputs-config": {"backend": "auto", "reasoning_parser": "qwen3"},
    "compilation-config": {"level": 3},
    "ssl-certfile": "cert.pem",
}
DEEP = "[" * 2000 + "]" * 2000
WORDS = [*TEXTS, "None", "nan", "~nobody-at-all", "\udcff", "{}", "9" * 400 + "k", DEEP, *"=.+-,"]
YAML = ["&a ", "*a", "&a [*a]", "<<: ", "? ", ": ", "- ", "\n", "  ", "---\n", "2026-13-01", "0x_"]
YAML += [f"!!{tag} " for tag in ("bool", "int", "float", "timestamp", "binary", "set", "omap")]


@pytest.fixture(autouse=True)
def _bare_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("VLLM_", "SHARDLINE_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def _no_folders(monkeypatch):
    """A mutated --download-dir could be anywhere."""
    monkeypatch.setattr(translation, "_make_folder", lambda _: None)


def any_flags(dice):
    flags = dict(dice.sample(sorted(VALID.items()), 3))
    honoured = [name for name, flag in FLAGS.items() if flag.fate == "honoured"]
    if (name := dice.choice([*honoured, *dice.sample([*FLAGS], 20)])) != "config":
        flags |= dice.choice([{}, {name: dice.choice([1, dice.choice(WORDS)])}])
    return {name: dice.value(v) if dice.random() < 0.3 else v for name, v in flags.items()}


def any_line(dice):
    line = ["m"]
    for name, value in any_flags(dice).items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        line += f"--{name}", *(v if isinstance(v, str) else json.dumps(v) for v in values)
    dotted = f"--{dice.choice(sorted(OBJECTS))}{'.a' * dice.choice([1, 2, 2000])}"
    more = [[dotted, dice.choice(WORDS)], [f"-{dice.choice([*SHORT])}"], [dice.choice(WORDS)]]
    line = dice.choice([line, line + more[0], dice.splice(line, more)])
    line = [dice.splice(word, WORDS) if dice.random() < 0.05 else word for word in line]
    return [*line, f"--api-key={KEY}"]


def any_file(dice):
    flags = {"model": "m", **any_flags(dice)}
    text = yaml.safe_dump(flags, default_flow_style=dice.choice([None, False]))
    text = dice.choice(
        [text, dice.splice(text, YAML), text.replace(": ", f": {dice.choice(YAML)}")]
    )
    return dice.choice([text.encode()] * 4 + [dice.overwrite(text.encode() + b"\n")])


def check_line(line):
    try:
        result = translate(line)
    except UsageError as error:
        message = error.format_message()
    else:
        message = " ".join(result.notes)
        # The launcher hands them on as JSON and in the environment.
        ServeSettings.model_validate_json(environment(result.settings)[SETTINGS_VARIABLE])
        assert not any("\0" in value for value in result.variables.values())
    assert KEY not in message


@pytest.mark.usefixtures("_no_folders")
def test_any_command_line(fuzz):
    fuzz(100, any_line, check_line)


@pytest.mark.usefixtures("_no_folders")
def test_any_config_file(fuzz, tmp_path):
    def check(data):
        (tmp_path / "c.yaml").write_bytes(data)
        check_line(["--config", "c.yaml"])

    fuzz(60, any_file, check)
