"""The examples of docs/openai.md, with only the address changed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/openai.md").read_text()


def examples(language, server):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert found
    return [example.replace("127.0.0.1:8000", server.http_address) for example in found]


def test_the_python_examples_run(server):
    names = {}
    for example in examples("python", server):
        exec(example, names)
    names["client"].close()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_shell_examples_run(server):
    for example in examples("sh", server):
        output = subprocess.check_output(["bash", "-ec", example], text=True)
        assert output.startswith("{")
        assert '"error":' not in output
