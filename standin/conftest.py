import gc
import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
pytest.register_assert_rewrite("tests.rig")

import torch  # noqa: E402

import standin.ledger  # noqa: E402, F401  It says so if the stand-in is missing.
from tests.rig.checkpoints import save_llama  # noqa: E402


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def _empty_gpu():
    yield
    gc.collect()
    torch.cuda.empty_cache()


_table = []


@pytest.fixture(scope="session")
def record_table():
    """Its lines are printed after the last test."""
    return lambda *lines: _table.extend(lines)


def pytest_terminal_summary(terminalreporter):
    if _table:
        terminalreporter.section("per step, on Llama-3.1-8B's shape")
        terminalreporter.write_line("\n".join(_table))
