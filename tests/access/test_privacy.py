import ssl
import traceback

import openai
import psutil
import pytest
from click.testing import CliRunner

from shardline import LLM, Client, RequestError
from shardline.cli import main
from shardline.settings import ClientSettings, ServeSettings
from shardline_protos.inference_pb2 import GenerateRequest
from shardline_shard.settings import ShardSettings
from tests.rig.processes import run, wait_for

PROMPT, WRONG_KEY = "my-gooseberry-diary", "sk-nearly-right"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI's, for its completions
def test_secrets_and_prompts_reach_no_log_span_or_command_line(
    locked, collector, pem, access, secrets
):
    context = ssl.create_default_context(cafile=pem.ca)
    context.load_cert_chain(pem.client, pem.client_key)
    with openai.OpenAI(
        base_url=f"https://{locked.http_address}/v1",
        api_key=secrets.api_key,
        http_client=openai.DefaultHttpxClient(verify=context),
    ) as http:
        http.completions.create(model="tiny", prompt=PROMPT, max_tokens=2)
        with pytest.raises(openai.BadRequestError):
            http.completions.create(model="tiny", prompt=[PROMPT, {"text": PROMPT}])
        with pytest.raises(openai.AuthenticationError) as http_refusal:
            http.with_options(api_key=WRONG_KEY).completions.create(model="tiny", prompt=PROMPT)
    with (
        Client(locked.address, **access | {"api_key": WRONG_KEY}) as stranger,
        pytest.raises(RequestError) as grpc_refusal,
    ):
        list(stranger.generate(PROMPT))
    list(locked.client.chat([{"role": "user", "content": PROMPT}], max_tokens=2))
    for role, text in [("user", PROMPT * 1000), ("narrator", PROMPT)]:
        with pytest.raises(RequestError):
            list(locked.client.chat([{"role": role, "content": text}]))

    # Spans leave in order, so once that of a later call is here, all of theirs are.
    before = collector.received.count(b"shardline.shard.step")
    list(locked.client.generate("a", max_tokens=1))
    with pytest.raises(RequestError, match=PROMPT):  # A refusal may quote; its span may not.
        list(locked.client.stream(GenerateRequest(prompt="a", model=PROMPT)))
    wait_for(lambda: b"NOT_FOUND" in collector.received, "the router's spans")
    wait_for(lambda: collector.received.count(b"shardline.shard.step") > before, "the shard's")

    commands = [psutil.Process(pid).cmdline() for pid in (locked.pid, *locked.descendants)]
    written = [locked.output, collector.received, commands, http_refusal.value, grpc_refusal.value]
    for private in (PROMPT, WRONG_KEY, secrets.api_key, secrets.shard_secret):
        assert [text for text in map(str, written) if private in text] == []


@pytest.mark.parametrize("verb", ["serve", "router", "shard", "generate", "chat", "status"])
def test_help_shows_no_secret(secrets, verb):
    env = {"SHARDLINE_API_KEY": secrets.api_key, "SHARDLINE_SHARD_SECRET": secrets.shard_secret}
    shown = CliRunner().invoke(main, [verb, "--help"], env=env).output
    assert "SECRET" in shown
    assert not any(secret in shown for secret in env.values())


def test_printed_settings_show_no_secret(secrets):
    for settings in (
        ServeSettings(model="m", **vars(secrets)),
        ShardSettings(shard_secret=secrets.shard_secret),
        ClientSettings(api_key=secrets.api_key),
    ):
        shown = f"{settings} {settings!r} {settings.model_dump()} {settings.model_dump_json()}"
        assert not any(secret in shown for secret in vars(secrets).values())


@pytest.mark.parametrize("make", [Client, LLM])
def test_a_malformed_key_is_refused_without_being_shown(make):
    key = "sk-marmalade\nsecond-line"
    with pytest.raises(ValueError, match="api_key is not valid: it must be printable") as failure:
        make("127.0.0.1:1", api_key=key)
    assert "marmalade" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("flag", ["--api-key", "--shard-secret"])
def test_an_empty_secret_is_an_error_rather_than_no_lock(flag):
    result = CliRunner().invoke(main, ["router", "m", flag, "\n"])
    assert (result.exit_code, f"{flag} is not valid: it is empty" in result.stderr) == (2, True)


def test_a_key_that_is_set_to_nothing_does_not_leave_the_server_open(llama):
    done = run("router", llama, "--port", 0, "--http-port", 0, env={"SHARDLINE_API_KEY": ""})
    assert (done.returncode, "--api-key" in done.stderr) == (2, True)
