import re
from pathlib import Path

import pytest

PROTOS = sorted((Path(__file__).parents[1] / "protos").glob("*.proto"))
DECLARATION = re.compile(r"\s*(message|enum|service|rpc|oneof) |.* = \d+;")


@pytest.mark.parametrize("path", PROTOS, ids=lambda path: path.name)
def test_every_declaration_has_a_comment(path):
    lines = path.read_text().splitlines()
    above = [lines[n - 1] for n, line in enumerate(lines) if DECLARATION.match(line)]
    assert len(above) > 50
    assert [line for line in above if not line.strip().startswith("//")] == []
