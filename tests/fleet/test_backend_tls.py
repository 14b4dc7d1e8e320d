"""Backends behind certificates and proxies, through a real gateway."""

import base64
import socket
import socketserver
import ssl
import threading
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from gateway.config.settings import ModelOptions
from gateway.core.errors import SetupError
from gateway.upstream.dialing import Network
from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.served import OFFLINE, Served

PRIVATE, FOREIGN = trustme.CA(), trustme.CA()
PAST = {"not_after": datetime(2020, 1, 1, tzinfo=UTC)}


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        socket.socket.shutdown(sink, socket.SHUT_RDWR)


def relay(client, port, opening=b""):
    with socket.create_connection(("127.0.0.1", port)) as backend:
        backend.sendall(opening)
        back = threading.Thread(target=pump, args=(backend, client), daemon=True)
        back.start()
        pump(client, backend)
        back.join()


@contextmanager
def listening(handle):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.block_on_close = True, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def server_context(certificate=None, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (certificate or PRIVATE.issue_cert("localhost")).configure_cert(context)
    PRIVATE.configure_trust(context)
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version
    return context


class SecureTgi(Tgi):
    """asyncio hangs up on a client that it does not accept, and sends no alert."""

    def __init__(self, context):
        super().__init__()
        self.url, create = f"https://localhost:{self.port}", self._loop.create_server
        self._loop.create_server = lambda *args, **options: create(*args, ssl=context, **options)


def alerting(context):
    """Like most servers, it tells the client why. It serves nothing."""

    def handle(client):
        with context.wrap_socket(client, server_side=True, do_handshake_on_connect=False) as tls:
            with suppress(ssl.SSLError):
                tls.do_handshake()
            while socket.socket.recv(tls, 65536):  # a reset might overtake the alert
                pass

    return listening(handle)


class Proxy:
    """Reaches only `ports`, on this machine, whatever host it is asked for."""

    LOGIN = b"proxy-authorization: Basic " + base64.b64encode(b"me:p@ss")

    def __init__(self, *ports):
        self.ports, self.asked = ports, []

    def __call__(self, client):
        head = client.recv(65536)
        method, target, rest = head.split(b" ", 2)
        url = urlsplit(b"//" + target if method == b"CONNECT" else target)
        self.asked.append((method.decode(), url.hostname.decode(), url.path.decode()))
        if self.LOGIN not in rest or url.port not in self.ports:
            status = 403 if self.LOGIN in rest else 407
            client.sendall(b"HTTP/1.1 %d No\r\ncontent-length: 0\r\n\r\n" % status)
        elif method == b"CONNECT":
            client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            relay(client, url.port)
        else:
            relay(client, url.port, b" ".join([method, url.path, rest]))


class ClosingTgi(Tgi):
    """So that the proxy sees every request."""

    async def handle(self, exchange):
        write_head = exchange._write_head
        exchange._write_head = lambda status, own: write_head(status, own | {"connection": "close"})
        await super().handle(exchange)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    PRIVATE.cert_pem.write_to_path(folder / "ca.pem")
    FOREIGN.cert_pem.write_to_path(folder / "foreign-ca.pem")
    good = PRIVATE.issue_cert("gateway.test")
    good.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    good.private_key_pem.write_to_path(folder / "key.pem")
    for name, one in {
        "both": good,
        "expired": PRIVATE.issue_cert("gateway.test", **PAST),
        "renewed": PRIVATE.issue_cert("gateway.test", **PAST),
        "foreign": FOREIGN.issue_cert("gateway.test"),
    }.items():
        one.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    locked = serialization.load_pem_private_key(good.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"secret"),
    )
    (folder / "locked.pem").write_bytes(locked)
    return folder


def files(folder, ca="ca", cert="both", key=None):
    named = {"backend_ca": ca, "backend_cert": cert, "backend_key": key}
    return {setting: str(folder / f"{name}.pem") for setting, name in named.items() if name}


@pytest.fixture(scope="module")
def site(folder):
    with ExitStack() as stack:

        def secure(*args, **options):
            return stack.enter_context(SecureTgi(server_context(*args, **options)))

        good, plain = secure(), stack.enter_context(ClosingTgi())
        hidden = secure(PRIVATE.issue_cert("hidden.test"))
        tells = f"https://localhost:{stack.enter_context(alerting(server_context()))}"
        proxy = Proxy(plain.port, hidden.port)
        address = f"127.0.0.1:{stack.enter_context(listening(proxy))}"
        through = {"backend_proxy": f"http://me:p%40ss@{address}"}
        models = {
            "one file": (good.url, files(folder)),
            "two files": (good.url, files(folder, cert="cert", key="key")),
            "by address": (f"dns+{good.url}", files(folder)),
            "forwarded": (f"http://hidden.test:{plain.port}", through),
            "tunnelled": (f"https://hidden.test:{hidden.port}", files(folder) | through),
            "renewed": (good.url, files(folder, cert="renewed")),
            "no ca": (good.url, files(folder, ca=None)),
            "wrong ca": (good.url, files(folder, ca="foreign-ca")),
            "wrong name": (hidden.url, files(folder)),
            "server expired": (secure(PRIVATE.issue_cert("localhost", **PAST)).url, files(folder)),
            "no cert, 1.2": (secure(version=ssl.TLSVersion.TLSv1_2).url, files(folder, cert=None)),
            "no login": (plain.url, {"backend_proxy": address}),
            "no tunnel": (good.url, files(folder) | through),
        }
        for cert in (None, "expired", "foreign"):
            models[f"{cert}, silent"] = (good.url, files(folder, cert=cert))
            models[f"{cert}, told"] = (tells, files(folder, cert=cert))
        listed = [{"name": name, "backends": [url], **own} for name, (url, own) in models.items()]
        settings = {"models": listed, "cache": "off", "dialect": "tgi", "log_format": "json"}
        gateway = stack.enter_context(run_gateway(settings=settings, env=OFFLINE))
        gateway.proxy = proxy
        yield gateway
        assert "p@ss" not in gateway.output and "p%40ss" not in gateway.output


def served_when_ready(site, name):
    served = Served(site, None, name)
    site.wait_for(lambda: served.chat().status == 200, name)
    return served


@pytest.mark.parametrize("name", ["one file", "two files", "by address", "forwarded", "tunnelled"])
def test_it_is_served(site, stream, name):
    assert served_when_ready(site, name).chat(stream=stream).text == "Hello world"


def test_checks_and_calls_both_go_through_the_proxy(site):
    served_when_ready(site, "forwarded")
    expected = {("GET", "hidden.test", "/info"), ("POST", "hidden.test", "/generate")}
    assert expected <= set(site.proxy.asked)


CAUSES = {
    "no ca": "unknown authority. Set backend_ca",
    "wrong ca": "not signed by an authority in backend_ca",
    "wrong name": "is for another host name",
    "server expired": "The backend's certificate has expired",
    "no cert, 1.2": "demands a client certificate",
    "None, silent": "demands a client certificate",
    "None, told": "The backend demands a client certificate",
    "expired, silent": "(backend_cert) has expired",
    "expired, told": "(backend_cert) has expired",
    "foreign, silent": "trusts the authority of the client certificate",
    "foreign, told": "from an authority that the backend does not trust",
    "no login": "The proxy wants a login",
    "no tunnel": "The proxy refuses",
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_reply_and_the_log_name_the_cause(site, name):
    served = Served(site, None, name)
    site.wait_for(lambda: CAUSES[name] in served.chat().error["message"], "the cause")
    answer = served.chat()
    assert answer.failure == (503, "backend_unavailable")
    assert "localhost" not in answer.error["message"]
    site.wait_for(lambda: CAUSES[name] in site.stderr, "a warning")


def test_a_renewed_certificate_is_taken_up_and_a_damaged_one_is_not(site, folder):
    assert Served(site, None, "renewed").chat().status == 503
    (folder / "renewed.pem").write_bytes((folder / "both.pem").read_bytes())
    served = served_when_ready(site, "renewed")
    (folder / "renewed.pem").write_text("half a file")
    site.wait_for(lambda: "earlier certificates stay in use" in site.stderr, "a warning")
    assert served.chat(n=4).status == 200  # on new connections too


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"ca": "absent"}, "backend_ca: cannot read"),
        ({"ca": "key"}, "backend_ca: .* holds no certificate"),
        ({"cert": "cert"}, "holds no usable key; set backend_key"),
        ({"cert": "key", "key": "cert"}, "backend_cert: .* holds no certificate"),
        ({"cert": "cert", "key": "foreign"}, "is not the key of"),
        ({"cert": "cert", "key": "locked"}, "is encrypted"),
        ({"cert": None, "key": "key"}, "set backend_cert too"),
    ],
)
def test_a_wrong_file_stops_start_up(folder, names, message):
    with pytest.raises(SetupError, match=message):
        Network(ModelOptions(**files(folder, **names)))


@pytest.mark.parametrize("url", ["socks5://me:secret@proxy:1080", "http://me:secret@proxy:port"])
def test_a_wrong_proxy_stops_start_up_and_is_not_quoted(url):
    with pytest.raises(SetupError, match="backend_proxy: write http") as raised:
        Network(ModelOptions(backend_proxy=url))
    assert "secret" not in str(raised.value)
