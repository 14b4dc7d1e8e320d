"""The gateway's own certificate: read, checked, and swapped while the port stays open."""

import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from gateway.config.files import Files
from gateway.config.settings import Settings
from gateway.core.errors import SetupError

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----.+?-----END [A-Z ]+-----", re.DOTALL)
_EXPIRED, _NOT_YET_VALID = 10, 9  # OpenSSL's codes


class NotYetValid(SetupError):
    """A fresh certificate may be ahead of this clock."""


def read_identity(settings: Settings, files: Files, in_use: bytes | None = None) -> bytes | None:
    """The chain and its key as one PEM text. That `in_use` passes even once it has expired."""
    if not settings.tls_cert:
        return None
    cert, key = Path(settings.tls_cert), Path(settings.tls_key or settings.tls_cert)
    pem = _read("tls_cert", cert, files)
    chain, keys = _CERTIFICATE.findall(pem), _PRIVATE_KEY.findall(_read("tls_key", key, files))
    if not chain:
        hint = "; are tls_cert and tls_key swapped?" * bool(_PRIVATE_KEY.search(pem))
        raise SetupError(f"tls_cert: {cert} holds no whole certificate in PEM form{hint}")
    if len(chain) != pem.count(b"-----BEGIN CERT"):
        raise SetupError(f"tls_cert: a certificate in {cert} is cut short")
    if not keys:
        hint = "" if settings.tls_key else "; set tls_key to the file that does"
        raise SetupError(f"tls_key: {key} holds no whole private key in PEM form{hint}")
    identity = b"\n".join([*chain, keys[0], b""])
    if identity != in_use:
        _check(identity, chain[0], cert, key)
    return identity


def _read(setting: str, path: Path, files: Files) -> bytes:
    try:
        return files.read(path)
    except SetupError as error:
        raise SetupError(f"{setting}: {error}") from None


def _check(identity: bytes, leaf: bytes, cert: Path, key: Path) -> None:
    try:
        _shake_hands(_context(identity), leaf)
    except ssl.SSLCertVerificationError as error:  # any other doubt is for the clients to judge
        if error.verify_code == _EXPIRED:
            raise SetupError(f"tls_cert: the certificate in {cert} has expired") from None
        if error.verify_code == _NOT_YET_VALID:
            raise NotYetValid(f"tls_cert: the certificate in {cert} is not valid yet") from None
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"tls_key: {key} is not the key of the first certificate in {cert}"
        else:
            reason = (error.reason or "damaged PEM").replace("_", " ").lower()
            problem = f"tls_cert: OpenSSL cannot use {cert} and its key ({reason})"
        raise SetupError(problem) from None


def _shake_hands(context: ssl.SSLContext, leaf: bytes) -> None:
    """In memory, with a client that trusts the certificate: `ssl` has no other way to its dates."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    trusting.load_verify_locations(cadata=leaf.decode(errors="replace"))
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = trusting.wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
    for side in (client, server, client):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()


def _context(identity: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with _as_file(identity) as path:
        context.load_cert_chain(path, password=_no_password)
    return context


def _no_password() -> NoReturn:
    """OpenSSL would otherwise ask at the terminal."""
    raise SetupError("tls_key: the key has a password; remove it with: openssl pkey -in KEY")


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """`ssl` loads only from a path. On Linux that needs no disk, which may be read-only."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("tls"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}" if in_memory else file.name


class Certificate:
    """What the listener shows. Open connections keep the one that they began with."""

    def __init__(self, identity: bytes) -> None:
        self._identity, self.context = identity, _context(identity)

    def renew(self, identity: bytes) -> None:
        if identity != self._identity:
            self._identity, self.context = identity, _context(identity)
