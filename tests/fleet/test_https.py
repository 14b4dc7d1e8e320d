"""`tls_cert` and `tls_key`."""

import socket
import ssl
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.fleet.editing import ADMIN, bearer, run_edited
from tests.support.backends.tgi import Tgi
from tests.support.commands import run_command
from tests.support.served import Served
from tests.support.waiting import DEADLINE

AUTHORITY = trustme.CA()
NOW, DAY = datetime.now(UTC), timedelta(days=1)


def issue(**options):
    """A chain through an intermediate authority, and its key."""
    leaf = AUTHORITY.create_child_ca().issue_cert("127.0.0.1", **options)
    return b"".join(one.bytes() for one in leaf.cert_chain_pems), leaf.private_key_pem.bytes()


def write(folder, chain, key):
    (folder / "tls.crt").write_bytes(chain)
    (folder / "tls.key").write_bytes(key)
    return "--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"


@pytest.mark.parametrize("workers", [1, 2])
def test_https_is_served_and_a_renewed_certificate_is_taken_up(tmp_path, workers):
    trusting = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode())
    first, second = issue(), issue(key_type=trustme.KeyType.RSA)
    flags = (*write(tmp_path, *first), "--workers", workers)

    def shows(chain):
        url = gateway.http.base_url
        with (
            socket.create_connection((url.host, url.port), DEADLINE) as plain,
            trusting.wrap_socket(plain, server_hostname=url.host) as secure,
        ):
            return chain.startswith(ssl.DER_cert_to_PEM_cert(secure.getpeercert(True)).encode())

    with Tgi() as backend:
        settings = {"backend": backend.url, "keys": [ADMIN]}
        with run_edited(
            tmp_path / "gateway.yaml", *flags, settings=settings, ready=False
        ) as edited:
            gateway = edited.gateway
            assert gateway.url.startswith("https://")
            gateway.http = httpx.Client(base_url=gateway.url, verify=trusting, trust_env=False)
            gateway.wait_until_ready()
            served = Served(gateway, backend, headers=bearer(ADMIN["key"]))
            assert served.chat(stream=True).text == "Hello world"
            with edited.expecting("rejected"):
                write(tmp_path, second[0], first[1])
            assert "is not the key of" in gateway.stderr and shows(first[0])
            with edited.expecting("applied"):
                write(tmp_path, *second)
            assert all(shows(second[0]) for _ in range(12))

            AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
            status = ("status", "--api-key", ADMIN["key"])
            assert (
                "applied" in run_command(*status, gateway.url, "--ca", tmp_path / "ca.pem").stdout
            )
            assert "with --ca" in run_command(*status, gateway.url).stderr
            assert "https://?" in run_command(*status, gateway.url.replace("s:", ":")).stderr


def test_unfinished_handshakes_are_bounded_in_number_and_time(tmp_path):
    flags = (*write(tmp_path, *issue()), "--backend", "127.0.0.1:9")
    path, trusting = tmp_path / "gateway.yaml", ssl.create_default_context()
    AUTHORITY.configure_trust(trusting)
    with (
        run_edited(path, *flags, settings={"upload_timeout": 600}, ready=False) as edited,
        ExitStack() as stack,
    ):
        gateway = edited.gateway
        silent = [stack.enter_context(gateway.connect()) for _ in range(520)]
        assert silent[0].recv(1) == b""
        assert httpx.get(f"{gateway.url}/healthz", verify=trusting, trust_env=False).is_success
        assert psutil.Process(gateway.process.pid).num_fds() < 512 + 30
        with edited.expecting("applied"):
            path.write_text("upload_timeout: 0.1\n")
        assert stack.enter_context(gateway.connect()).recv(1) == b""
        gateway.process.terminate()
        assert gateway.process.wait(DEADLINE) == 0


def with_password(key):
    pem, lock = serialization.Encoding.PEM, serialization.BestAvailableEncryption(b"word")
    loaded = serialization.load_pem_private_key(key, None)
    return loaded.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock)


CHAIN, KEY = issue()
WRONG = {
    "has expired": issue(not_before=NOW - 2 * DAY, not_after=NOW - DAY),
    "is not valid yet": issue(not_before=NOW + DAY),
    "is not the key of the first certificate": (CHAIN, issue()[1]),
    "swapped?": (KEY, CHAIN),
    "is cut short": (CHAIN[:-100], KEY),
    "holds no whole certificate": (b"", KEY),
    "holds no whole private key": (CHAIN, KEY[:-40]),
    "has a password": (CHAIN, with_password(KEY)),
    "OpenSSL cannot use": (CHAIN[:30] + CHAIN[90:], KEY),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_certificate_is_named(tmp_path, cause):
    result = run_command("check", "--backend", "tgi", *write(tmp_path, *WRONG[cause]))
    assert result.exit_code == 1 and cause in result.stderr


def test_one_file_may_hold_both_and_a_missing_one_is_named(tmp_path):
    cert, key = write(tmp_path, (KEY + CHAIN).replace(b"\n", b"\r\n"), CHAIN)[1::2]
    check = ("check", "--backend", "tgi")
    assert run_command(*check, "--tls-cert", cert).exit_code == 0
    assert "set tls_key" in run_command(*check, "--tls-cert", key).stderr
    assert "tls_key needs tls_cert" in run_command(*check, "--tls-key", cert).stderr
    assert "tls_cert: cannot read absent" in run_command(*check, "--tls-cert", "absent").stderr
