import pytest

pytest.register_assert_rewrite("tests.containers.engine")

from tests.containers.engine import Engine  # noqa: E402
from tests.containers.images import cpu_image  # noqa: E402
from tests.rig.checkpoints import save_llama  # noqa: E402


@pytest.fixture(scope="session")
def image():
    return cpu_image()


@pytest.fixture(scope="session")
def mountable_llama(tmp_path_factory):
    """User 10001 may read it, and its context holds a stream that outlasts a `podman kill`."""
    folder = save_llama(tmp_path_factory.mktemp("mountable"), max_position_embeddings=8192)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    return folder


@pytest.fixture
def engine(image, tmp_path):
    with Engine(tmp_path) as engine:
        yield engine
        engine.clear()
