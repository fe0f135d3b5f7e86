"""Clients and agent frameworks, at their defaults, call a tool through each family's template."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from conformance.clients.job import MODEL, NAME
from tests.rig.processes import Server
from tests.rig.scripted import CONTEXT, CUE
from tests.rig.templates import FAMILIES

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".venv-conformance-agents/bin/python"
# The clients' whole environment, so that no key, proxy or tracing of the user's reaches them.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads any .env file that it finds
    "HF_HUB_OFFLINE": "1",
}
APIS = {
    "openai": ("chat", "responses"),
    "anthropic": ("messages",),
    "agents": ("chat", "responses"),
    "pydantic_ai": ("chat", "responses", "messages"),
    "langchain": ("chat", "responses", "messages"),
    "litellm": ("chat", "responses", "messages"),
}
OVERFLOWS = {
    "openai": "BadRequestError",
    "anthropic": "BadRequestError",
    "agents": "BadRequestError",
    "pydantic_ai": "ModelContextWindowExceededError",
    "langchain": "ContextOverflowError",
    "litellm": "ContextWindowExceededError",
}
# ChatOpenAI drops `reasoning_content`. Of a response these show only summaries, and ask for none.
SHOW_NO_THOUGHTS = {("langchain", "chat"), ("langchain", "responses"), ("litellm", "responses")}

CALLS = [{"code": "007", "days": 3}, {"code": "true", "days": 14}]
THOUGHTS = ["I should look.", "Found him."]
ANSWER = "He is in Tromsø 🙂"
SIGHTING = {"code": "007", "city": "Tromsø"}
# The tool's result tells the checkpoint in which form this package wants a typed answer.
TYPED_CUES = {"agents": "result-for-json", "pydantic_ai": "result-for-a-call"}

pytestmark = [
    pytest.mark.skipif(not PYTHON.exists(), reason="`make conformance` installs the clients"),
    pytest.mark.timeout(900),
]


class Case(NamedTuple):
    package: str
    api: str
    stream: bool
    typed: bool = False
    overlong: bool = False

    def __str__(self):
        return f"{self.package}-{self.api}-{'streamed' if self.stream else 'whole'}"

    def job(self, server):
        return {
            "url": f"http://{server.http_address}",
            "api": self.api,
            "stream": self.stream,
            "typed": self.typed,
            "question": "Where is he?" * (CONTEXT // 10 if self.overlong else 1),
            "result": TYPED_CUES[self.package] if self.typed else CUE,
        }


PLAIN = [Case(name, api, stream) for name in APIS for api in APIS[name] for stream in (False, True)]
TYPED = [case._replace(typed=True) for case in PLAIN if case.package in TYPED_CUES]
OVERLONG = [case._replace(overlong=True) for case in PLAIN]


def calls_of(family):
    return CALLS[:1] if family.between is None else CALLS


def serve(family, folder):
    as_json = family.answering(json.dumps(SIGHTING, ensure_ascii=False), THOUGHTS[1])
    as_call = family.calling(("final_result", SIGHTING), thought=THOUGHTS[1])
    family.save(
        folder,
        family.calling(*((NAME, call) for call in calls_of(family)), thought=THOUGHTS[0]),
        family.answering(ANSWER, THOUGHTS[1]),
        more=[
            (TYPED_CUES["agents"], as_json, family.end),
            (TYPED_CUES["pydantic_ai"], as_call, family.call_end or family.end),
        ],
    )
    return Server(folder, "--served-model-name", MODEL)


def run(cases, clients, server):
    """All at once, which takes the server little longer than one."""
    shares = {name: [case for case in cases if case.package == name] for name in clients}
    for name, client in clients.items():
        print(
            json.dumps([case.job(server) for case in shares[name]]), file=client.stdin, flush=True
        )
    lines = {name: client.stdout.readline() for name, client in clients.items()}
    assert all(lines.values()), f"these exited: {[name for name in lines if not lines[name]]}"
    # Clients try again after a 500, and that would hide it.
    assert "Traceback" not in server.output
    reports = {}
    for name, line in lines.items():
        reports |= zip(shares[name], json.loads(line), strict=True)
    return reports


@pytest.fixture(scope="module")
def clients():
    """A process for each package serves every family, since some take long to import."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        clients = {}
        for name in APIS:
            command = [PYTHON, "-m", "conformance.clients", name]
            client = subprocess.Popen(command, cwd=ROOT, env=OFFLINE, **options)
            clients[name] = stack.enter_context(client)
            stack.callback(client.kill)
        yield clients


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def reports(family, clients, tmp_path_factory):
    with serve(family, tmp_path_factory.mktemp(family.template)) as server:
        return run(PLAIN + TYPED, clients, server)


@pytest.fixture(scope="module")
def refusals(clients, tmp_path_factory):
    with serve(FAMILIES["qwen3"], tmp_path_factory.mktemp("overlong")) as server:
        return run(OVERLONG, clients, server)


def assert_loop(family, case, report, answer):
    if report["error"]:
        pytest.fail(report["error"], pytrace=False)
    # Frameworks run a turn's calls on threads, in any order.
    assert sorted(report["calls"], key=lambda call: call["days"]) == calls_of(family)
    assert report["answer"] == answer
    if (case.package, case.api) not in SHOW_NO_THOUGHTS:
        thoughts = [thought.strip() for thought in report["thoughts"] if thought]
        assert thoughts == (THOUGHTS if family.thought else [])
    assert report["outside"] == []


@pytest.mark.parametrize("case", PLAIN, ids=str)
def test_a_client_calls_the_tool_and_gets_the_answer(family, reports, case):
    assert_loop(family, case, reports[case], ANSWER)


@pytest.mark.parametrize("case", TYPED, ids=str)
def test_a_framework_calls_the_tool_and_gets_a_typed_answer(family, reports, case):
    assert_loop(family, case, reports[case], SIGHTING)


@pytest.mark.parametrize("case", OVERLONG, ids=str)
def test_a_client_knows_an_overlong_prompt_for_what_it_is(refusals, case):
    report = refusals[case]
    assert report["error"], report
    assert OVERFLOWS[case.package] in report["kinds"], report["error"]
    if case.package == "anthropic":
        assert "prompt is too long" in report["error"]
    elif case.package in ("openai", "agents"):
        assert report["code"] == "context_length_exceeded"
