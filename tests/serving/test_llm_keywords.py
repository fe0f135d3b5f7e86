"""What the keywords of vLLM's `LLM` mean here. No server is started."""

import os
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import constants, get_token

from shardline import LLM
from shardline.hub_access import hub_access
from shardline.settings import ServeSettings

OWN = {"model": "m", "port": 0, "http_port": 0, "drain_timeout": 0, "log_level": "warning"}
YARN = {"rope_type": "yarn", "factor": 4.0}


def launched_with(**keywords):
    with mock.patch("shardline.llm.PrivateServer") as server:
        LLM("m", **keywords).close()
    return server.call_args.args


@pytest.mark.parametrize(
    ("keywords", "settings"),
    [
        ({"quantization": "awq_marlin"}, {"quantization": "awq"}),
        ({"quantization": "gptq_marlin"}, {"quantization": "gptq"}),
        ({"quantization": "AWQ", "dtype": "half"}, {"quantization": "awq", "dtype": "float16"}),
        ({"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8"}),
        ({"model_impl": "vllm", "load_format": "safetensors"}, {"model_impl": "native"}),
        ({"max_model_len": -1, "data_parallel_size": None, "tokenizer_mode": "mistral"}, {}),
        ({"max_num_batched_tokens": 131072}, {"max_num_batched_tokens": 65536}),
        ({"rope_scaling": YARN}, {"hf_overrides": {"rope_scaling": YARN}}),
        ({"num_scheduler_steps": 8}, {}),
        ({"speculative_config": {"model": Path("d")}}, {"speculative_config": {"model": "d"}}),
        ({"cpu_offload_gb": 4, "logprobs_mode": "raw_logprobs", "tokenizer_mode": "slow"}, {}),
        ({"structured_outputs_config": {"backend": "xgrammar"}, "max_logprobs": 20}, {}),
        ({"enable_sleep_mode": False, "logits_processors": [], "hf_token": True}, {}),
        ({"data_parallel_size": 2}, {"replicas": 2}),
        ({"data_parallel_size": 2, "enable_expert_parallel": True}, {"tp": 2}),
        ({"num_gpu_blocks_override": 10, "block_size": 32}, {"kv_cache_tokens": 320}),
        ({"port": 7, "tp": 2, "api_key": "k"}, {"port": 7, "tp": 2, "api_key": "k"}),
        ({"lora": {"a": "x"}, "lora_modules": ["b=y"]}, {"lora": {"a": "x", "b": "y"}}),
        (
            {"tokenizer": Path("t"), "served_model_name": "x"},
            {"tokenizer": "t", "served_model_name": ["x"]},
        ),
    ],
)
def test_a_keyword_means_what_its_flag_does(keywords, settings):
    assert launched_with(**keywords) == (ServeSettings(**OWN | settings), {})


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"zebra": None}, TypeError, "argument 'zebra'"),
        ({"config": "c.yaml"}, TypeError, "argument 'config'"),
        ({"max_logprobs": 100}, TypeError, "argument 'max_logprobs'.*at most 20"),
        ({"task": "embed"}, TypeError, "argument 'task'.*only text generation"),
        ({"tokenizer_mode": "zebra"}, ValueError, "^tokenizer_mode zebra"),
        ({"data_parallel_size": 0}, ValueError, "^data_parallel_size is 0"),
        ({"port": -1}, ValueError, "^port is -1"),
        ({"api_key": ""}, ValueError, "^api_key is not valid"),
        ({"hf_overrides": abs}, ValueError, "^hf_overrides must be"),
    ],
)
def test_a_refusal_names_the_keyword(keywords, error, words):
    with pytest.raises(error, match=words):
        launched_with(**keywords)


def test_a_token_and_a_cache_are_for_one_llm_alone(tmp_path):
    before = dict(os.environ), constants.HF_HUB_CACHE
    _, variables = launched_with(hf_token="made-up", download_dir=tmp_path)
    assert variables == {"HF_TOKEN": "made-up", "HF_HUB_CACHE": str(tmp_path)}
    with hub_access(variables):
        assert (get_token(), constants.HF_HUB_CACHE) == ("made-up", str(tmp_path))
    is_restored = (dict(os.environ), constants.HF_HUB_CACHE) == before
    assert is_restored
