"""What a command line of vLLM's means here. The recipes are from vllm-project/recipes."""

import os
import shlex
from pathlib import Path

import pytest
from click import UsageError

from shardline.cli.vllm import translate
from shardline.settings import ServeSettings
from shardline.vllm.flags import FLAGS, SHORT

KEY = "sk-marmalade"
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture(autouse=True)
def _bare_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("VLLM_", "SHARDLINE_"))]:
        monkeypatch.delenv(name)


def settings_of(line):
    return translate(shlex.split(line)).settings


def plain(**settings):
    return ServeSettings(**{"model": "m", "port": 0} | settings)


def refusal(line):
    with pytest.raises(UsageError) as failure:
        settings_of(line)
    assert KEY not in failure.value.format_message()
    return failure.value.format_message()


RECIPES = {
    "deepseek-ai/DeepSeek-R1-0528 --trust-remote-code --tensor-parallel-size 8 "
    "--enable_expert_parallel": {"trust_remote_code": True, "tp": 8},
    "openai/gpt-oss-120b --tensor_parallel_size 8 --max-model-len 131072 --max-num-seqs 128 "
    "--max-num-batched-tokens 10240 --gpu-memory-utilization 0.85 --no-enable-prefix-caching": {
        "tp": 8,
        "max_model_len": 131072,
        "max_num_seqs": 128,
        "max_num_batched_tokens": 10240,
        "gpu_memory_utilization": 0.85,
        "enable_prefix_caching": False,
    },
    """openai/gpt-oss-120b --compilation-config '{"full_cuda_graph": true}' --block-size 64""": {},
    "Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel --mm-encoder-tp-mode data "
    "--mm-processor-cache-type shm --reasoning-parser qwen3 --enable-prefix-caching "
    "--enable-auto-tool-choice --tool-call-parser qwen3_coder": {
        "tp": 8,
        "reasoning_parser": "qwen3",
        "tool_call_parser": "qwen3_coder",
    },
    "Qwen/Qwen3-Next-80B-A3B-Instruct --tokenizer-mode auto --gpu-memory-utilization 0.8 "
    """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' """
    "--tensor-parallel-size 4 --no-enable-chunked-prefill": {
        "gpu_memory_utilization": 0.8,
        "tp": 4,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    },
}


@pytest.mark.parametrize("line", RECIPES, ids=lambda line: line.split()[0])
def test_a_recipe_is_taken_as_it_is(line):
    assert settings_of(line) == plain(model=line.split()[0], **RECIPES[line])


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("-sc.method ngram -sc.num_speculative_tokens 3", {"method": "ngram"}),
        ("--speculative-model [ngram] --num-speculative-tokens 3", {"method": "ngram"}),
        ("--spec-method eagle3 --spec-model h --spec-tokens 3", {"method": "eagle3", "model": "h"}),
    ],
)
def test_each_spelling_of_speculation_gives_one_config(flags, config):
    assert settings_of(f"m {flags}").speculative_config == config | {"num_speculative_tokens": 3}


def test_a_method_of_speculation_that_is_missing_is_noted():
    translation = translate(["m", "--speculative-config", '{"method": "medusa", "model": "h"}'])
    assert translation.settings == plain()
    assert "medusa is missing here" in " ".join(translation.notes)


def test_a_recipe_with_a_config_file_is_taken_as_it_is():
    Path("blackwell.yaml").write_text(
        "kv-cache-dtype: fp8\n"
        """compilation-config: '{"pass_config":{"enable_attn_fusion":true}}'\n"""
        "async-scheduling: true\nno-enable-prefix-caching: true\nmax-num-batched-tokens: 8192\n"
    )
    assert settings_of("m --config blackwell.yaml --max-num-seqs 512") == plain(
        kv_cache_dtype="fp8",
        enable_prefix_caching=False,
        max_num_batched_tokens=8192,
        max_num_seqs=512,
    )


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--model m --port=9 --host ::", {"http_port": 9, "host": "::"}),
        ("--enforce-eager m --grpc-port 7", {"enforce_eager": True, "port": 7}),
        ("m --grpc --port 7", {"port": 7, "http_port": 0}),
        ("m -tp=2 -dp 3 -dpl 3 -pp 1 -O3 -cc.mode=3", {"tp": 2, "replicas": 3}),
        ("m --tensor-parallel 2 --threads 3", {"tp": 2, "threads": 3}),
        ("m -q awq_marlin --dtype half", {"quantization": "awq", "dtype": "float16"}),
        ("m -q None --kv_cache_dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        (
            "m --model-impl vllm --load-format dummy",
            {"model_impl": "native", "load_format": "dummy"},
        ),
        ("m --tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
        ("m --shard-secret None --hf-token None", {"shard_secret": "None"}),
        ("m --tls-cert None --tls-key None", {"tls_cert": "None", "tls_key": "None"}),
        ("m --lora a=x --lora-modules b=y", {"lora": {"a": "x", "b": "y"}}),
        ("m --max-model-len 32k", {"max_model_len": 32000}),
        ("m --max-model-len 32K", {"max_model_len": 32768}),
        ("m --max_model_len=25.6k", {"max_model_len": 25600}),
        ("m --max-model-len -1", {}),
        ("m --max-model-len 9 --max-model-len auto", {}),
        ("m --max-num-batched-tokens 1M", {"max_num_batched_tokens": 65536}),
        ("m --num-gpu-blocks-override 10 --block-size 32", {"kv_cache_tokens": 320}),
        ("m --enforce-eager --no-enforce-eager --no-enable-sleep-mode", {}),
        ("m --trust-remote-code=False --enforce-eager True", {"enforce_eager": True}),
        ("m --served-model-name a_b c --seed 0", {"served_model_name": ["a_b", "c"]}),
        (
            """m --enable-lora --lora-modules a=x=1 '{"name": "b", "path": "y", "base": "m"}'""",
            {"lora": {"a": "x=1", "b": "y"}},
        ),
        (
            """m --rope-scaling '{"rope_type": "yarn", "factor": 4.0}' --rope-theta 1e6 """
            """--hf-overrides '{"a": 1}'""",
            {"hf_overrides": {"a": 1, "rope_scaling": YARN, "rope_theta": 1e6}},
        ),
        (
            "m --hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0 "
            "--hf-overrides.architectures+ A,B --hf-overrides.sliding_window 4K",
            {
                "hf_overrides": {
                    "rope_scaling": YARN,
                    "architectures": ["A", "B"],
                    "sliding_window": 4096,
                }
            },
        ),
        (
            "m --generation-config vllm --override-generation-config.top_k -1",
            {"generation_config": "vllm", "override_generation_config": {"top_k": -1}},
        ),
        ("m --structured-outputs-config.reasoning_parser none", {"reasoning_parser": "none"}),
        (
            "m --ssl-certfile c --ssl-keyfile k --ssl-ca-certs a --ssl-cert-reqs 2",
            {"tls_cert": "c", "tls_key": "k", "tls_client_ca": "a"},
        ),
        ("m --ssl-certfile c --ssl-ca-certs a", {"tls_cert": "c", "tls_key": "c"}),
        (
            "m --disable-uvicorn-access-log --log-level DEBUG --shutdown-timeout 5",
            {"access_log": False, "log_level": "debug", "drain_timeout": 5},
        ),
    ],
)
def test_a_flag_means_what_it_does_in_vllm(line, settings):
    assert settings_of(line) == plain(**settings)


@pytest.mark.parametrize("fate", ["not needed", "refused"])
def test_no_flag_is_passed_over_in_silence(fate):
    flags = [flag for flag in FLAGS.values() if flag.fate == fate]
    words = [
        str(flag) if flag.takes == "nothing" else f"{flag}={flag.usual[0] if noted else 99}"
        for flag in flags
        for noted in [flag.usual and fate == "not needed"]
    ]
    if fate == "refused":
        said = refusal(shlex.join(["m", *words]))
    else:
        translation = translate(["m", *words])
        said = " ".join(translation.notes).replace(",", " ").replace(":", " ")
        assert translation.settings == plain()
    assert {*map(str, flags)} <= {*said.split()}
    assert {*SHORT.values()} <= FLAGS.keys()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--port 1", "MODEL is missing"),
        (
            f"m --api-kye={KEY}",
            "--api-kye is not a flag that Shardline knows; did you mean --api-k",
        ),
        ("m -x", "-x is not a flag"),
        ("m --max-num 3", "--max-num could be --max-num-seqs or"),
        (f"m '--api-key {KEY}'", "--api-key and its value must be two arguments"),
        (f"m --hf-token a {KEY}", "a stray value after --hf-token"),
        (f"m --api-key {KEY} {KEY}2", "--api-key takes one key here"),
        (f"m --api-key {KEY}é", "--api-key is not valid"),
        ("m --api-key ''", "--api-key is not valid: it is empty"),
        ("m --api-key --port 1", "--api-key needs a value"),
        (f"m --hf-token -{KEY}", "starts with a dash as --hf-token=VALUE"),
        (f"m --api-key a --{KEY}", "starts with a dash as --api-key=VALUE"),
        (f"m --hf-token{KEY}", "--hf-token and its value must be two arguments"),
        ("m --hf-token a --zebra", "--zebra is not a flag"),
        ("m --hf-overrides {a --hf-overrides.b 1", "--hf-overrides is not JSON"),
        ("m --port 70000", "--port is '70000'"),
        ("m -tp 0", "--tensor-parallel-size is '0'"),
        ("m --max-model-len 1.5K", "--max-model-len is '1.5K'"),
        ("m -q bitsandbytes", "--quantization is 'bitsandbytes'"),
        ("m --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype is 'fp8_e5m2'"),
        ("m -pcp 2", "--prefill-context-parallel-size 2 is not supported"),
        ("m -dp 16 -dpl 8", "--data-parallel-size-local must equal"),
        ("m --task embed", "--task embed is not supported"),
        ("m --enforce-eager=maybe", "--enforce-eager is a switch"),
        ("m --port.a 1", "--port has no fields"),
        ("m --hf-overrides {a:1}", "--hf-overrides is not JSON"),
        ("m --rope-scaling []", "--rope-scaling must be a JSON object"),
        ("m --rope-theta big", "--rope-theta is 'big'"),
        ("m --lora-modules a", "--lora-modules is ['a']: each adapter needs a name and a path"),
        ("""m --lora-modules '{"name": "a"}'""", "--lora-modules needs a path"),
        ("m --ssl-cert-reqs 1", "--ssl-cert-reqs 1 is not supported"),
        ("m --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        (
            "m --structured-outputs-config.disable_any_whitespace true",
            "whitespace is not supported",
        ),
        ("m --download-dir /dev/null/x", "cannot use /dev/null/x (--download-dir)"),
        ("m --download-dir ~nobody-at-all", "cannot use ~nobody-at-all (--download-dir)"),
        ("m --config ~nobody-at-all", "cannot read ~nobody-at-all (--config)"),
        pytest.param(f"m --hf-overrides{'.a' * 2000} 1", "nested more than 32", id="dots"),
        pytest.param(f"m --hf-overrides.a {'[' * 300}{']' * 300}", "nested more", id="lists"),
        pytest.param(f"m --rope-theta {'[' * 2000}", "it must be a number", id="brackets"),
        pytest.param("m --hf-overrides.a \udcff", "--hf-overrides is not valid UTF-8", id="bytes"),
        ("m --config none.yaml", "cannot read none.yaml (--config)"),
    ],
)
def test_a_mistake_is_named(line, message):
    assert message in refusal(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_a_config_file_however_it_was_saved(encoding):
    text = """# Café
        model: other
        port: 9  # for HTTP
        tensor_parallel_size: 4
        enforce-eager: yes
        enable-prefix-caching: false
        quantization:
        api-key: 0123
        served-model-name: [3.10, é]
        lora-modules:
          - a=x
          - {name: b, path: y}
        hf-overrides:
          rope_scaling: {rope_type: yarn, factor: 4.0}
    """
    Path("my config.yml").write_text(text, encoding, newline="\r\n")
    assert settings_of("m --tp 2 '--config=my config.yml' --no-enforce-eager") == plain(
        http_port=9,
        tp=2,
        enable_prefix_caching=False,
        api_key="0123",
        served_model_name=["3.10", "é"],
        lora={"a": "x", "b": "y"},
        hf_overrides={"rope_scaling": YARN},
    )
    assert settings_of("--config 'my config.yml'").model == "other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'port: 1\napi-key: "{KEY}', "is not valid YAML, at line 2"),
        (f"api-key: *{KEY}", "is not valid YAML, at line 1"),
        (f"api-key={KEY}", "must have a line of `flag: value`"),
        ("api-key:", "--api-key needs a value"),
        ("shard-secret:", "--shard-secret needs a value"),
        ("zebra: 1", "--config c.yaml: --zebra is not a flag"),
        ("port: [1, 2]", "--port takes one value"),
        ("port: !!bool 9", "is not valid YAML"),
        ('hf-token: "a\\0"', "--hf-token has a null character"),
        ('hf-token: "\\ud800"', "--hf-token is not valid UTF-8"),
        ("lora: &a [*a]", "is nested more than 32 deep"),
        pytest.param(
            "0: &0 a\n" + "".join(f"{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(30)),
            "has aliases that make it over 100 times as long",
            id="aliases",
        ),
        ("config: c.yaml", "names another --config"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(text, message):
    Path("c.yaml").write_text(text)
    assert message in refusal("m --config c.yaml")


def test_a_config_file_reads_exponents_as_numbers():
    Path("c.yaml").write_text("hf-overrides: {rope_theta: 1e6, a: [1.5E3, -2e-1], b: '1e6', c: 1e}")
    expected = {"rope_theta": 1e6, "a": [1500, -0.2], "b": "1e6", "c": "1e"}
    assert settings_of("m --config c.yaml").hf_overrides == expected


@pytest.mark.parametrize(
    ("line", "settings", "loser"),
    [
        ("--kv-offloading-size 4 --swap-space 2", {"swap_space": 4}, "--swap-space"),
        ("--swap-space 2 --kv-offloading-size 4", {"swap_space": 4}, "--swap-space"),
        ("--replicas 2 -dp 3", {"replicas": 3}, "--replicas"),
        (
            "--rope-theta 2 --hf-overrides.rope_theta 3",
            {"hf_overrides": {"rope_theta": 2}},
            "--hf-overrides.rope_theta",
        ),
    ],
)
def test_a_flag_that_another_overrides_is_noted(line, settings, loser):
    translation = translate(["m", *line.split()])
    assert translation.settings == plain(**settings)
    assert translation.notes[0].startswith(f"{loser} is overridden by")


def test_variables_give_way_to_flags(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert "VLLM_API_KEY is set, but empty" in refusal("m")
    for name, value in {"VLLM_API_KEY": KEY, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "9"}.items():
        monkeypatch.setenv(name, value)
    assert settings_of("m") == plain(api_key=KEY, http_keep_alive=9)
    for name, value in {"SHARDLINE_API_KEY": "ours", "SHARDLINE_PORT": "7"}.items():
        monkeypatch.setenv(name, value)
    assert settings_of("m") == plain(api_key="ours", port=7, http_keep_alive=9)
    assert settings_of("m --api-key flag").api_key.get_secret_value() == "flag"
