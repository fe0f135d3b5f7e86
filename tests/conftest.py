import gc
import os
import signal
import sys

import hypothesis
import pytest

# Hundreds of processes import the same modules, and `make test` installs them without bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("tests.rig")

from tests.rig.interpreter import interpret_without_a_gpu  # noqa: E402

interpret_without_a_gpu()

from tests.rig import checkpoints, forkserver  # noqa: E402
from tests.rig.processes import NEVER_FROZEN, Server  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
forkserver.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The tests that ask for more time go first, so that no worker is left alone with one."""
    items.sort(key=lambda item: -item.get_closest_marker("timeout", pytest.mark.timeout(0)).args[0])


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


@pytest.fixture(autouse=True)
def forget_remote_code():
    """transformers imports it as one package, whose folder would hide the next test's."""
    yield
    if sys.modules.pop("transformers_modules", None):
        for name in [name for name in sys.modules if name.startswith("transformers_modules.")]:
            del sys.modules[name]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("tiny llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return checkpoints.save_gpt2(tmp_path_factory.mktemp("tiny-gpt2"))


@pytest.fixture(scope="session")
def server(llama):
    """Two ranks of the tiny Llama, for tests that leave it as they found it."""
    flags = ("--tp", 2, "--served-model-name", "tiny", *NEVER_FROZEN)
    with Server(llama, *flags, cold=True) as server:
        yield server
        epochs = {name: group.epoch for name, group in server.groups().items()}
        assert epochs == {"g0": 1}, "a test broke the group, or left another behind"
        assert "Traceback" not in server.output
