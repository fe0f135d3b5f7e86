"""guidellm benchmarks Shardline, and every request gets the tokens that it asked for."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.rig.checkpoints import SMOLLM
from tests.rig.processes import Server

GUIDELLM = Path(__file__).parents[1] / ".venv-conformance/bin/guidellm"
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 32, 16

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM, "--max-model-len", 2048) as server:
        yield server


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_short_benchmark_completes_every_request(server, route, tmp_path):
    report = tmp_path / "report.json"
    options = {
        "backend": f"openai_http,target=http://{server.http_address},request_format={route}",
        "profile": "concurrent,streams=4",
        "constraint": f"max_requests,count={REQUESTS}",
        "data": f"synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "output": f"json,path={report}",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    subprocess.run([GUIDELLM, "run", *flags, "--disable-progress"], cwd=tmp_path, check=True)

    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [each["output_tokens"] for each in requests["successful"]] == [OUTPUT_TOKENS] * REQUESTS
    for each in requests["successful"]:
        assert each["prompt_tokens"] >= PROMPT_TOKENS
        assert each["time_to_first_token_ms"] is not None
    server.wait_until_idle()
