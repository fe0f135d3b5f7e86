"""The examples of docs/responses.md and docs/anthropic.md, with only the address changed."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["responses.md", "anthropic.md"])
def test_the_example_runs(server, capsys, page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    names = {}
    exec(example.replace("127.0.0.1:8000", server.http_address), names)
    names["client"].close()
    assert capsys.readouterr().out
