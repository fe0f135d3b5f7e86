"""lm-eval scores a model the same through Shardline as through transformers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.rig.checkpoints import SMOLLM
from tests.rig.processes import Server

HERE = Path(__file__).parent
LM_EVAL = HERE.parent / ".venv-conformance/bin/lm-eval"
METRICS = {
    "facts_choice": ["acc", "acc_norm"],
    "facts_generation": ["exact_match"],
    "facts_perplexity": ["bits_per_byte"],
}

pytestmark = pytest.mark.timeout(900)


class Evaluation:
    def __init__(self, folder, backend, **arguments):
        self._folder = folder
        command = [LM_EVAL, "run", "--model", backend, "--device", "cpu", "--batch_size", "4"]
        command += ["--model_args", ",".join(f"{k}={v}" for k, v in arguments.items())]
        command += ["--include_path", ".", "--tasks", ",".join(METRICS)]
        command += ["--log_samples", "--output_path", folder]
        environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "datasets")}
        subprocess.run(command, cwd=HERE / "lm_eval_tasks", env=environment, check=True)

    def score(self, task, metric):
        (path,) = self._folder.rglob("results_*.json")
        return json.loads(path.read_text())["results"][task][f"{metric},none"]

    def answers(self, task):
        (path,) = self._folder.rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda s: s["doc_id"])
        assert len(samples) == 8
        return [answer for sample in samples for answer in sample["filtered_resps"]]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    with Server(SMOLLM, "--tp", 2, "--dtype", "float32", "--max-model-len", 2048) as server:
        url = f"http://{server.http_address}/v1/completions"
        folder = tmp_path_factory.mktemp("shardline")
        return Evaluation(folder, "local-completions", model=SMOLLM, base_url=url, max_retries=1)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return Evaluation(tmp_path_factory.mktemp("hf"), "hf", pretrained=SMOLLM, dtype="float32")


@pytest.mark.parametrize("task", METRICS)
def test_scores_equal_those_of_the_hf_backend(ours, theirs, task):
    for metric in METRICS[task]:
        assert ours.score(task, metric) == pytest.approx(theirs.score(task, metric), abs=1e-4)


def test_every_choice_has_the_same_likelihood_and_greediness(ours, theirs):
    pairs = zip(ours.answers("facts_choice"), theirs.answers("facts_choice"), strict=True)
    for (logprob, is_greedy), (expected, expected_greedy) in pairs:
        assert float(logprob) == pytest.approx(float(expected), abs=1e-3)
        assert is_greedy == expected_greedy


def test_every_generated_answer_is_the_same(ours, theirs):
    assert ours.answers("facts_generation") == theirs.answers("facts_generation")
