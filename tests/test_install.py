"""Installed away from the checkout, as a user would have it."""

import subprocess
import sys
from pathlib import Path

import pytest

from shardline.outputs import join
from tests.rig.processes import Server

ROOT = Path(__file__).parents[1]


def wheel(folder):
    # By way of an sdist, so that a source file missing from it fails the build.
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", [wheel, lambda _: f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_a_plain_install_serves(server, llama, tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, shardline = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/shardline"
    install = [pip, "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, source(tmp_path)], check=True, cwd=tmp_path)
    with Server(llama, "--tp", 2, command=[shardline], cwd=tmp_path) as installed:
        tokens = [join(s.client.generate("a", seed=1, max_tokens=9)) for s in (installed, server)]
        assert tokens[0].token_ids == tokens[1].token_ids
        assert installed.stop() == 0
