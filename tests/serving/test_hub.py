"""What a start asks of Hugging Face, against a hub on loopback."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.rig import checkpoints, oracle
from tests.rig.hub import Hub
from tests.rig.processes import Router, Server, run
from tests.router.folders import edit, with_own_code, write

NAME = "acme/tiny"
TEXT_FILES = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
CLUTTER = ["README.md", "tokenizer.model", "vocab.json", "train.py", "onnx/config.json", "x.json"]


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hf home") as hub:
        yield hub


@pytest.fixture
def folder(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "published")
    for name in CLUTTER:
        write(folder / name)
    return folder


def downloaded(hub, name=NAME):
    return sorted(path.removeprefix(f"{name}/") for path in hub.downloads if name in path)


def answers_as(server, llama):
    (response,) = server.client.generate([5, 6, 7], max_tokens=1, temperature=0)
    return response.token_ids[0] == oracle.reference_logits(llama, [5, 6, 7], keep=1).argmax()


def refusal(*arguments, env):
    ports = ["--port", 0, "--http-port", 0, "--shard-endpoint", "tcp://127.0.0.1:0"]
    result = run("router", *arguments, *ports, env=env)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.full
def test_two_ranks_download_each_needed_file_once_and_then_start_offline(hub, folder, llama):
    (folder / "model.safetensors").unlink()
    checkpoints.save_llama(folder, max_shard_size="200KB")
    weights = [path.name for path in folder.glob("model*")]
    assert len(weights) > 2
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        write(folder / name)
    hub.publish(NAME, folder, token="hf_secret")
    with Server(NAME, "--tp", 2, env=hub.env | {"HF_TOKEN": "hf_secret"}) as server:
        assert answers_as(server, llama)
    assert downloaded(hub) == sorted(TEXT_FILES + weights)

    requests = hub.requests
    with Server(NAME, env=hub.env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert answers_as(server, llama)
    assert hub.requests == requests


@pytest.mark.full
def test_a_revision_with_pickled_weights_serves_online_offline_and_by_its_symlinks(
    hub, folder, llama, tmp_path
):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    commit = hub.publish(NAME, folder, branch="v2")
    write(folder / "pytorch_model.bin")
    hub.publish(NAME, folder)
    snapshot = tmp_path / "hf home/hub/models--acme--tiny/snapshots" / commit
    for model, offline in [(NAME, "0"), (NAME, "1"), (snapshot, "1")]:
        with Server(model, "--revision", "v2", env=hub.env | {"HF_HUB_OFFLINE": offline}) as server:
            assert answers_as(server, llama)
    assert (snapshot / "config.json").is_symlink()
    assert downloaded(hub) == sorted([*TEXT_FILES, "pytorch_model.bin"])


def test_the_router_fetches_only_text_and_trusted_code_of_each_repository(hub, folder, tmp_path):
    hub.publish(NAME, with_own_code(folder), branch="v2")
    hub.publish("acme/words", folder)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        write(tmp_path / "adapter" / name, r=8)
    hub.publish("acme/sql", tmp_path / "adapter")

    flags = ["--revision", "v2", "--tokenizer", "acme/words", "--lora", "sql=acme/sql"]
    with Router(NAME, *flags, "--trust-remote-code", env=hub.env, cold=True) as router:
        assert router.client.status().max_model_len == 77
        assert router.client.tokenize("THE Router") == router.client.tokenize("the router")
        assert "libtorch" not in Path(f"/proc/{router.pid}/maps").read_text()
    config = ["config.json", "configuration_zebra.py", "generation_config.json", "sizes.py"]
    assert downloaded(hub) == config
    words = {*TEXT_FILES, "tokenization_zebra.py"} - {"generation_config.json"}
    assert downloaded(hub, "acme/words") == sorted(words)
    assert downloaded(hub, "acme/sql") == ["adapter_config.json"]


@pytest.mark.full
def test_untrusted_code_is_not_even_downloaded(hub, folder):
    hub.publish(NAME, with_own_code(folder))
    assert "--trust-remote-code" in refusal(NAME, env=hub.env)
    assert downloaded(hub) == ["config.json"]


@pytest.mark.full
def test_without_a_tokenizer_json_the_older_files_are_fetched(hub, folder):
    checkpoints.byte_level_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").unlink()
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    hub.publish(NAME, folder)
    with Router(NAME, env=hub.env) as router:
        assert router.client.tokenize("a shard") == checkpoints.byte_level_tokenizer().encode(
            "a shard"
        )


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([NAME], {}, "is a gated model"),
        ([NAME], {"HF_TOKEN": "hf_wrong"}, "set HF_TOKEN"),
        ([NAME, "--revision", "v9"], {}, "has no revision 'v9' (--revision)"),
        ([NAME], {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
        (["acme/absent"], {}, "neither a folder nor a model on Hugging Face"),
        ([NAME, "--lora", "a=acme/absent"], {}, "--lora a: 'acme/absent' is neither"),
    ],
)
def test_what_cannot_be_had_is_refused_with_its_cause(hub, folder, arguments, env, message):
    hub.publish(NAME, folder, token="hf_secret")
    assert message in refusal(*arguments, env=hub.env | env)
