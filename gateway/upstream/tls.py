"""The certificates of both sides of a connection to a backend, and what is wrong with them."""

import os
import ssl
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from gateway.config.settings import ModelOptions
from gateway.core.errors import SetupError
from gateway.upstream.faults import Refused, refused

_FILES = ("backend_ca", "backend_cert", "backend_key")
# By OpenSSL's X509_V_ERR codes.
_DATES = {9: "is not valid yet", 10: "has expired"}
_UNKNOWN_AUTHORITY = (2, 7, 18, 19, 20, 21)
_WRONG_NAME = (62, 64)
# By the alert that a server sends.
_REJECTIONS = {
    "CERTIFICATE_EXPIRED": "has expired. Renew it",
    "UNKNOWN_CA": "is from an authority that the backend does not trust",
    "CERTIFICATE_REVOKED": "has been revoked",
    "UNSUPPORTED_CERTIFICATE": "is not meant for clients",
}
_CLIENT_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "ACCESS_DENIED", "DECRYPT_ERROR")


class Tls:
    """Raises `SetupError` if a file that the settings name cannot be used."""

    def __init__(self, options: ModelOptions) -> None:
        self.files = {
            name: Path(path).expanduser() for name in _FILES if (path := getattr(options, name))
        }
        self._stamps = self._stamp()
        if self.files:
            self.context = _context(self.files)

    @cached_property
    def context(self) -> ssl.SSLContext:
        """The system's certificates are slow to load, and most backends need none."""
        return ssl.create_default_context()  # honours SSL_CERT_FILE and SSL_CERT_DIR

    def renew(self) -> bool:
        """Reads the files again if they have changed. Wrong ones raise once, and change nothing."""
        before, self._stamps = self._stamps, self._stamp()
        if before != self._stamps:
            self.context = _context(self.files)
        return before != self._stamps

    def _stamp(self) -> list[tuple[int, int, int]]:
        stamps = []
        for path in self.files.values():
            with suppress(OSError):
                status = os.stat(path)
                stamps.append((status.st_ino, status.st_size, status.st_mtime_ns))
        return stamps

    def explain(self, error: BaseException | None) -> Refused | None:
        """None unless the error shows that TLS was refused, by either side."""
        if isinstance(error, ssl.SSLCertVerificationError):
            return refused(f"The backend's certificate {self._flaw(error)}.", repr(error))
        reason = (error.reason or "") if isinstance(error, ssl.SSLError) else ""
        if "ALERT" in reason and any(alert in reason for alert in _CLIENT_ALERTS):
            return self.rejection(repr(error))
        return None

    def _flaw(self, error: ssl.SSLCertVerificationError) -> str:
        if error.verify_code in _DATES:
            return f"{_DATES[error.verify_code]}. Renew it, or check the clock"
        if error.verify_code in _WRONG_NAME:
            return "is for another host name. Use that name in the backend's URL"
        if error.verify_code not in _UNKNOWN_AUTHORITY:
            return f"cannot be used: {error.verify_message}"
        if "backend_ca" in self.files:
            return "is not signed by an authority in backend_ca"
        return "is from an unknown authority. Set backend_ca to that authority's certificate"

    def rejection(self, detail: str) -> Refused:
        """For a server that says that it does not accept the gateway."""
        if "backend_cert" not in self.files:
            advice = "Set backend_cert and backend_key."
            return refused(f"The backend demands a client certificate. {advice}", detail)
        told = [flaw for alert, flaw in _REJECTIONS.items() if alert in detail]
        flaw = told[0] if told else self._own_dates() or "is not accepted by the backend"
        return refused(f"The gateway's client certificate (backend_cert) {flaw}.", detail)

    def suspicion(self, detail: str) -> Refused:
        """For one that hangs up without a word, as many do on a client that they do not accept."""
        if "backend_cert" not in self.files:
            advice = "If it demands a client certificate, set backend_cert and backend_key"
        elif flaw := self._own_dates():
            advice = f"The gateway's client certificate (backend_cert) {flaw}"
        else:
            advice = "Check that it trusts the authority of the client certificate (backend_cert)"
        return refused(f"The backend closed the TLS connection without a reply. {advice}.", detail)

    def _own_dates(self) -> str | None:
        """`ssl` cannot read a certificate's dates, but it checks them in a handshake in memory."""
        client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), _server_trusting_anyone()
        client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        try:
            server.load_verify_locations(self.files["backend_cert"])
            for context in (client, server):
                _load_identity(context, self.files)
            sides = client.wrap_bio(back, there), server.wrap_bio(there, back, server_side=True)
            for side in sides * 2:
                with suppress(ssl.SSLWantReadError):
                    side.do_handshake()
        except ssl.SSLCertVerificationError as error:
            return _DATES.get(error.verify_code)
        except (OSError, SetupError):
            pass
        return None


def _server_trusting_anyone() -> ssl.SSLContext:
    """Whom it is told to trust, that is, even if that is no authority."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.verify_mode = ssl.CERT_REQUIRED
    server.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return server


def _context(files: dict[str, Path]) -> ssl.SSLContext:
    for name, path in files.items():
        try:
            content = path.read_bytes()
        except OSError as error:
            raise SetupError(f"{name}: cannot read {path}: {error.strerror}") from None
        kind = "PRIVATE KEY" if name == "backend_key" else "CERTIFICATE"
        if f"{kind}-----".encode() not in content:
            raise SetupError(f"{name}: {path} holds no {kind.lower()} in PEM form")
    try:
        context = ssl.create_default_context(cafile=files.get("backend_ca"))
    except OSError as error:
        raise SetupError(f"backend_ca: {files.get('backend_ca')} is damaged: {error}") from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an intermediate authority will do
    if "backend_cert" in files:
        _load_identity(context, files)
    elif "backend_key" in files:
        raise SetupError("backend_key: set backend_cert too, to the key's certificate")
    return context


def _load_identity(context: ssl.SSLContext, files: dict[str, Path]) -> None:
    cert, key = files["backend_cert"], files.get("backend_key")

    def password() -> NoReturn:  # OpenSSL would ask for it on the terminal
        raise SetupError(
            f"backend_key: {key or cert} is encrypted; give the key without a password"
        )

    try:
        context.load_cert_chain(cert, key, password)
    except OSError as error:
        if "KEY_VALUES_MISMATCH" in str(error) or "NO_CERTIFICATE_ASSIGNED" in str(error):
            raise SetupError(f"backend_key: {key or cert} is not the key of {cert}") from None
        if key is None:
            raise SetupError(f"backend_cert: {cert} holds no usable key; set backend_key") from None
        raise SetupError(f"backend_cert: {cert} or its key {key} is damaged: {error}") from None
