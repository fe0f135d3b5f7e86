import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import settings
from shardline.client import DEFAULT_ADDRESS
from tests.rig.checkpoints import SMOLLM

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_settings_page_is_current():
    assert settings.PAGE.read_text() == settings.render(), "run `make format`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/tools.md", "docs/python.md"])
def test_the_examples_run(server, llama, page):
    examples = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    ran = 0
    for language, code in examples:
        code = code.replace(DEFAULT_ADDRESS, server.address).replace(SMOLLM, str(llama))
        if language == "python":
            command = [sys.executable, "-c", code]
        elif code.startswith("grpcurl") and shutil.which("grpcurl"):
            command = ["sh", "-c", code]
        else:
            continue
        assert subprocess.check_output(command).strip()
        ran += 1
    assert ran
