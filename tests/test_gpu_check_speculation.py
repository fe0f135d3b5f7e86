"""The parts of `make gpu-check`'s stages for speculation that need no server."""

import math
from dataclasses import replace

import pytest
from huggingface_hub import constants

from benchmarks.gpu_check import speculation
from benchmarks.gpu_check.drafters import parting
from benchmarks.gpu_check.modes import SAMPLE
from benchmarks.gpu_check.report import Record
from benchmarks.gpu_check.stage import Stage
from shardline_protos import inference_pb2 as api


def test_each_depth_is_timed_and_says_what_the_goal_needs(tmp_path):
    record = Record("speculation", tmp_path)
    stage = Stage(replace(SAMPLE, settings={"enforce_eager": True, "threads": 1}), record)
    pair = speculation.save_pair(stage, speculation.FEWEST_LAYERS)
    speculation.time_steps(stage, speculation.load_runner(stage, *pair))
    rows = record.rows()
    assert [row["what"] for row in rows] == ["a step with 0 drafts", "a step with 2 drafts"]
    assert [row["needed"] / row["value"] for row in rows] == pytest.approx([400, 400])


def test_weights_come_from_a_variable_or_a_cache_that_has_more_than_a_config(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delenv("EAGLE3_HEAD", raising=False)
    assert not speculation.find_weights("EAGLE3_HEAD")
    cached = tmp_path / "models--yuhuili--EAGLE3-LLaMA3.1-Instruct-8B"
    for name, text in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    assert not speculation.find_weights("EAGLE3_HEAD")
    (cached / "snapshots/abc/pytorch_model.bin").touch()
    assert speculation.find_weights("EAGLE3_HEAD") == "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"
    monkeypatch.setenv("EAGLE3_HEAD", "my/head")
    assert speculation.find_weights("EAGLE3_HEAD") == "my/head"


@pytest.mark.parametrize(
    ("token_ids", "gap"), [([7, 7], None), ([7, 8], 0.25), ([8, 9], 0.25), ([7, 9], math.inf)]
)
def test_answers_are_compared_where_they_first_differ(token_ids, gap):
    top = [{"token_id": 7, "logprob": -1}, {"token_id": 8, "logprob": -1.25}]
    plain = api.GenerateResponse(logprobs=[top[0] | {"top": top}] * 2)
    assert parting(api.GenerateResponse(token_ids=token_ids), plain) == gap
