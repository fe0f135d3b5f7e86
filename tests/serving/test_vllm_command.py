"""One real `shardline vllm serve`, of a gated model on a hub on loopback."""

import json
import shutil
from types import SimpleNamespace

import openai
import pytest

from shardline import Client
from tests.rig import checkpoints, families, oracle
from tests.rig.hub import Hub
from tests.rig.processes import NEVER_FROZEN, Process, run

NAME, KEY, TOKEN = "acme/tiny", "sk-marmalade", "hf_quince"
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
PROMPT = oracle.random_prompt(90)


@pytest.fixture(scope="module")
def served(llama, tmp_path_factory):
    home = tmp_path_factory.mktemp("vllm")
    families.save_adapter(home / "sql", llama)
    (config := home / "config.yaml").write_text("max-model-len: 3K\nserved-model-name: unused\n")
    retold = shutil.copytree(llama, home / "retold")
    (retold / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with Hub(home / "hf") as hub:
        hub.publish(NAME, llama, token=TOKEN)
        hub.publish(NAME, retold, branch="retold", token=TOKEN)
        flags = [
            *("--config", config, "--port", 0, "--served_model_name", "first", "second"),
            *("--hf-overrides", json.dumps({"rope_scaling": YARN}), "--hf-token", TOKEN),
            *("--download-dir", home / "models", "--tokenizer-revision", "retold"),
            *("--override-generation-config", '{"temperature": 0, "max_new_tokens": 12}'),
            *("--enable-lora", "--lora-modules", f"sql={home / 'sql'}", *NEVER_FROZEN),
        ]
        with Process("vllm", "serve", NAME, *flags, env=hub.env | {"VLLM_API_KEY": KEY}) as process:
            address, url = process.expect(r"Ready: first on gRPC (\S+), health on (\S+)/").groups()
            http = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
            yield SimpleNamespace(process=process, address=address, http=http, home=home)


def test_overrides_give_what_transformers_does_with_them(served, llama, tmp_path):
    scaled = shutil.copytree(llama, tmp_path / "scaled")
    theta = json.loads((llama / "config.json").read_text())["rope_parameters"]["rope_theta"]
    checkpoints.edit_config(scaled, rope_parameters=YARN | {"rope_theta": theta})
    answer = served.http.completions.create(
        model="first", prompt=PROMPT, max_tokens=1, echo=True, logprobs=0
    )
    for folder, agrees in (scaled, True), (llama, False):
        scores = oracle.reference_logits(folder, PROMPT).log_softmax(-1)
        # The last is the best token's, since the default temperature is now 0.
        expected = [*scores[range(len(PROMPT) - 1), PROMPT[1:]].tolist(), scores[-1].max().item()]
        got = answer.choices[0].logprobs.token_logprobs[1:]
        assert (got == pytest.approx(expected, abs=1e-3)) == agrees


def test_every_name_is_listed_and_repeated(served):
    cards = [(card.id, card.parent, card.max_model_len) for card in served.http.models.list()]
    assert cards == [("first", None, 3072), ("second", None, 3072), ("sql", "first", 3072)]
    assert served.http.models.retrieve("second").root == NAME
    first, second, sql = answers = [
        served.http.completions.create(model=name, prompt=PROMPT, max_tokens=8)
        for name, *_ in cards
    ]
    assert [answer.model for answer in answers] == ["first", "second", "sql"]
    assert first.choices == second.choices != sql.choices


def test_max_new_tokens_limits_every_request(served):
    answer = served.http.completions.create(
        model="first", prompt=PROMPT, max_tokens=50, extra_body={"ignore_eos": True}
    )
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (12, "length")


def test_the_tokenizer_comes_from_its_own_revision(served, llama):
    answer = served.http.chat.completions.create(
        model="first", messages=[{"role": "user", "content": "The router"}], max_tokens=1
    )
    assert answer.usage.prompt_tokens == len(oracle.reference_tokenizer(llama).encode("The router"))


def test_vllms_variable_guards_the_server_and_stays_out_of_the_log(served):
    with pytest.raises(openai.AuthenticationError):
        served.http.with_options(api_key="wrong").models.list()
    with Client(served.address, api_key=KEY) as client:
        assert client.status().model == "first"
    output = served.process.output
    assert "--enable-lora: not needed here" in output
    assert [secret for secret in (KEY, TOKEN) if secret in output] == []


def test_files_go_to_the_download_folder(served):
    assert any((served.home / "models").rglob("model.safetensors"))
    assert not (served.home / "hf/hub").exists()


def test_every_refused_flag_is_named_at_once():
    done = run("vllm", "serve", "m", "-pcp", 2, "--headless")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "--prefill-context-parallel-size 2 is not supported" in done.stderr
    assert "--headless is not supported" in done.stderr
