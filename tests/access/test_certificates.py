import re

import pytest
from cryptography.hazmat.primitives import serialization

from shardline_router.api.tls import load_server_tls
from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings
from tests.rig.processes import run


@pytest.fixture
def files(pem, tmp_path):
    key = serialization.load_pem_private_key(pem.server_key.read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"passphrase"))
    (tmp_path / "encrypted").write_bytes(locked)
    (tmp_path / "empty").touch()
    made = {name: tmp_path / name for name in ("encrypted", "empty", "missing")}
    return vars(pem) | made | {"folder": tmp_path, "contents": pem.server_key.read_text()}


@pytest.mark.parametrize(
    ("cert", "key", "client_ca", "message"),
    [
        ("server", None, None, "--tls-cert and --tls-key go together"),
        (None, "server_key", None, "--tls-cert and --tls-key go together"),
        (None, None, "ca", "--tls-client-ca needs --tls-cert"),
        ("missing", "server_key", None, "(--tls-cert): No such file"),
        ("server", "folder", None, "(--tls-key): Is a directory"),
        ("server_key", "server", None, "(--tls-cert) is not a PEM certificate"),
        ("server", "empty", None, "(--tls-key) is not the PEM private key of"),
        ("server", "client_key", None, "(--tls-key) is not the PEM private key of"),
        ("server", "encrypted", None, "(--tls-key) is encrypted"),
        ("server", "contents", None, "--tls-key takes the path of a file"),
        ("server", "server_key", "empty", "(--tls-client-ca) is not a PEM certificate"),
    ],
)
def test_a_bad_file_is_named_by_its_flag(files, cert, key, client_ca, message):
    paths = {"tls_cert": cert, "tls_key": key, "tls_client_ca": client_ca}
    settings = RouterSettings(model="m", **{flag: files.get(name) for flag, name in paths.items()})
    with pytest.raises(StartError, match=re.escape(message)) as failure:
        load_server_tls(settings)
    assert "PRIVATE KEY" not in str(failure.value)


def test_a_bad_certificate_stops_a_start_with_one_line(llama, pem):
    done = run("router", llama, "--tls-cert", pem.server, "--tls-key", pem.client_key)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "(--tls-key)" in line) == (2, True)
