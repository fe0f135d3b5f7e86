import warnings

import pytest

from tests.openai_api.clients import client_of


@pytest.fixture(autouse=True)
def _completions_are_not_deprecated_here():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client
