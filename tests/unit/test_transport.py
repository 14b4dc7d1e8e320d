"""Both HTTP clients against real sockets that say exactly what a test tells them to."""

import asyncio
import gzip
import re
import socket
import ssl
import struct
import zlib
from time import monotonic

import pytest
import trustme

from gateway.core.errors import BackendFault, Unreachable
from gateway.upstream import transport
from gateway.upstream.transport import Endpoint
from tests.support.waiting import DEADLINE

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"content-length: 5\r\n\r\nhello"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"
CLOSE, RESET, HANG = object(), object(), object()


class Peer:
    """Follows one script for each request. The last one repeats."""

    def __init__(self, scripts):
        self.scripts = list(scripts)
        self.requests = []
        self.writers = []
        self.hung_up = asyncio.Event()

    async def serve(self, reader, writer):
        self.writers.append(writer)
        try:
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                size = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
                self.requests.append(head + await reader.readexactly(size))
                for step in self.scripts.pop(0) if self.scripts[1:] else self.scripts[0]:
                    await self._act(step, reader, writer)
        except (OSError, EOFError):
            self.hung_up.set()
        finally:
            writer.close()

    async def _act(self, step, reader, writer):
        if step is CLOSE:
            writer.close()
        elif step is RESET:
            reset(writer)
        elif step is HANG:
            await reader.readexactly(1)
        elif isinstance(step, asyncio.Event):
            await step.wait()
        else:
            writer.write(step)
            await writer.drain()
            await asyncio.sleep(0.001)


def reset(writer):
    no_linger = struct.pack("ii", 1, 0)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    writer.transport.abort()


@pytest.fixture
async def listen():
    started = []

    async def start(*scripts, tls=None, host="127.0.0.1", address=None):
        peer = Peer(scripts)
        server = await asyncio.start_server(peer.serve, "127.0.0.1", 0, ssl=tls)
        url = f"{'https' if tls else 'http'}://{host}:{server.sockets[0].getsockname()[1]}/base"
        peer.server, peer.endpoint = server, Endpoint(url, "token", DEADLINE, address)
        started.append(peer)
        return peer

    yield start
    for peer in started:
        peer.server.close()
        peer.endpoint.close()
        for writer in peer.writers:
            writer.close()
    await asyncio.sleep(0.005)


def soon(seconds=DEADLINE):
    return monotonic() + seconds


async def until(condition):
    async with asyncio.timeout(DEADLINE):
        while not condition():
            await asyncio.sleep(0.005)


async def lean(endpoint, seconds=DEADLINE):
    deadline = soon(seconds)
    connection = await endpoint.post("/path", b"{}", b"", deadline)
    try:
        return connection.status, await connection.read_all(deadline)
    finally:
        endpoint.release(connection, finished=False)


async def general(endpoint, seconds=DEADLINE):
    return await endpoint.ask("/path", b"{}", seconds)


@pytest.fixture(params=[lean, general])
def client(request):
    return request.param


async def fault_of(call):
    with pytest.raises(BackendFault) as raised:
        await call
    assert "127.0.0.1" not in raised.value.message
    return raised.value


async def test_the_request(listen, client, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "not a proxy")
    peer = await listen([HELLO])
    await client(peer.endpoint)
    (request,) = peer.requests
    assert request.startswith(b"POST /base/path HTTP/1.1\r\n") and request.endswith(b"\r\n\r\n{}")
    assert b"\r\nauthorization: Bearer token\r\n" in request


WHOLE = {
    "length": [HELLO],
    "chunked": [CHUNKED + b"2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\ntrailer: 1\r\n\r\n"],
    "until close": [OK + b"\r\nhello", CLOSE],
    "HTTP/1.0": [b"HTTP/1.0 200 OK\r\n\r\nhello", CLOSE],
    "1xx first": [b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: x\r\n\r\n" + HELLO],
}


@pytest.mark.parametrize("bytewise", [False, True])
@pytest.mark.parametrize("name", WHOLE)
async def test_a_whole_reply(listen, client, name, bytewise):
    data, *rest = WHOLE[name]
    peer = await listen([*([bytes([byte]) for byte in data] if bytewise else [data]), *rest])
    assert [await client(peer.endpoint) for _ in range(2)] == [(200, b"hello")] * 2


BROKEN = {
    "nothing": [CLOSE],
    "reset": [RESET],
    "half a head": [OK + b"content-", CLOSE],
    "short body": [HELLO[:-1], CLOSE],
    "no last chunk": [CHUNKED + b"5\r\nhello\r\n", CLOSE],
    "bad chunk": [CHUNKED + b"xyz\r\n", HANG],
    "reset before close": [OK + b"\r\nhel", RESET],
    "only 1xx": [b"HTTP/1.1 100 Continue\r\n\r\n", CLOSE],
    "upgrade": [b"HTTP/1.1 101 Go\r\nupgrade: x\r\nconnection: upgrade\r\n\r\n", HANG],
    "another protocol": [b"-ERR unknown command\r\n\r\n", HANG],
    "two lengths": [OK + b"content-length: 1\r\ncontent-length: 5\r\n\r\nhello", HANG],
    "endless head": [OK + b"x: ", *[b"x" * 65536] * 64, HANG],
}


@pytest.mark.parametrize("name", BROKEN)
async def test_a_broken_reply(listen, client, name):
    peer = await listen(BROKEN[name])
    assert (await fault_of(client(peer.endpoint))).code == "backend_error"
    assert len(peer.requests) == 1


async def test_an_endless_body(listen, client, monkeypatch):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 100_000)
    peer = await listen([OK + b"\r\n", *[b"x" * 65536] * 8, HANG])
    assert "too large" in (await fault_of(client(peer.endpoint, 5))).message


async def test_a_redirect_is_not_followed(listen, client):
    peer = await listen([b"HTTP/1.1 307 Go\r\nlocation: /else\r\ncontent-length: 0\r\n\r\n"])
    assert await client(peer.endpoint) == (307, b"")


async def test_a_closed_port(listen, client):
    peer = await listen()
    peer.server.close()
    assert isinstance(await fault_of(client(peer.endpoint)), Unreachable)


async def test_a_server_that_resets_as_it_accepts(client):
    async with await asyncio.start_server(lambda _, out: reset(out), "127.0.0.1", 0) as server:
        endpoint = Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None, 5)
        await asyncio.gather(*(fault_of(client(endpoint)) for _ in range(30)))


@pytest.mark.parametrize("script", [[HANG], [HELLO[:-1], HANG], [CHUNKED, *[b"1\r\nx\r\n"] * 9999]])
async def test_a_deadline_closes_the_connection(listen, client, script):
    peer = await listen(script)
    assert (await fault_of(client(peer.endpoint, 0.3))).code == "backend_timeout"
    await until(lambda: all(writer.is_closing() for writer in peer.writers))


@pytest.mark.parametrize("script", [[HANG], [HELLO[:-1], HANG]])
async def test_cancelling_closes_the_connection(listen, client, script):
    peer = await listen(script)
    call = asyncio.create_task(client(peer.endpoint))
    await until(lambda: peer.requests)
    call.cancel()
    await until(peer.hung_up.is_set)
    await asyncio.wait([call])
    assert call.cancelled() and not peer.endpoint.idle


@pytest.fixture
def certify(tmp_path, monkeypatch):
    """Gives a server's TLS context. By default the clients trust its authority."""
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def context(name, authority=trusted):
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(name).configure_cert(server)
        return server

    return context


@pytest.mark.parametrize("name", WHOLE)
async def test_tls(listen, client, certify, name):
    peer = await listen(WHOLE[name], tls=certify("127.0.0.1"))
    assert [await client(peer.endpoint) for _ in range(2)] == [(200, b"hello")] * 2


async def test_tls_to_a_pinned_address_checks_the_name(listen, client, certify):
    pinned = {"host": "backend.test", "address": "127.0.0.1"}
    peer = await listen([HELLO], tls=certify("backend.test"), **pinned)
    assert await client(peer.endpoint) == (200, b"hello")
    assert b"\r\nhost: backend.test:" in peer.requests[0]
    peer = await listen([HELLO], tls=certify("127.0.0.1"), **pinned)
    assert isinstance(await fault_of(client(peer.endpoint)), Unreachable)


@pytest.mark.parametrize("flaw", ["untrusted", "wrong name"])
async def test_a_bad_certificate_gets_no_request(listen, client, certify, flaw):
    tls = certify("127.0.0.1", trustme.CA()) if flaw == "untrusted" else certify("other.test")
    peer = await listen([HELLO], tls=tls)
    assert "certificate verify failed" in (await fault_of(client(peer.endpoint))).detail
    assert not peer.requests


async def test_garbage_inside_tls(listen, client, certify):
    peer = await listen([HANG], tls=certify("127.0.0.1"))
    call = asyncio.create_task(fault_of(client(peer.endpoint)))
    await until(lambda: peer.requests)
    with peer.writers[0].get_extra_info("socket").dup() as raw:
        raw.send(b"not a TLS record")
    assert (await call).code == "backend_error"


async def test_a_connection_is_kept_unless_the_server_says_otherwise(listen):
    peer = await listen([HELLO], [HELLO], [OK + b"connection: close\r\n" + HELLO[len(OK) :]])
    for connections in (1, 1, 1, 2):
        assert await lean(peer.endpoint) == (200, b"hello")
        assert len(peer.writers) == connections


async def test_a_vanished_host_would_be_noticed(listen):
    peer = await listen([HELLO])
    await lean(peer.endpoint)
    (connection,) = peer.endpoint.idle
    raw = connection._socket.get_extra_info("socket")
    assert raw.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.parametrize("ending", [CLOSE, RESET])
async def test_a_stale_connection_is_reported_and_nothing_is_sent_again(listen, ending):
    peer = await listen([HELLO], [ending])
    await lean(peer.endpoint)
    assert [(await fault_of(lean(peer.endpoint))).stale for _ in range(2)] == [True, False]
    assert len(peer.requests) == 3


async def test_a_call_that_was_partly_answered_is_not_sent_again(listen):
    peer = await listen([HELLO], [OK, CLOSE])
    await lean(peer.endpoint)
    assert not (await fault_of(lean(peer.endpoint))).stale
    assert len(peer.requests) == 2


@pytest.mark.parametrize("script", [[HELLO + HELLO], [HELLO, HELLO], [HELLO, CLOSE]])
async def test_nothing_after_a_reply_reaches_the_next_call(listen, script):
    peer = await listen(script, [HELLO.replace(b"hello", b"fresh")])
    assert await lean(peer.endpoint) == (200, b"hello")
    await until(lambda: not peer.endpoint.idle)
    assert await lean(peer.endpoint) == (200, b"fresh")


async def test_a_stream_is_reused_once_its_tail_has_come(listen):
    tail = asyncio.Event()
    peer = await listen([CHUNKED + b"4\r\nlast\r\n", tail, b"1\r\n\n\r\n0\r\n\r\n"], [HELLO])
    connection = await peer.endpoint.post("/", b"", b"", soon())
    assert await connection.read(soon()) == b"last"
    peer.endpoint.release(connection, finished=True)
    assert not peer.endpoint.idle
    tail.set()
    await until(lambda: peer.endpoint.idle)
    assert await lean(peer.endpoint) == (200, b"hello")
    assert len(peer.writers) == 1


@pytest.mark.parametrize("finished", [False, True])
async def test_a_stream_that_never_ends_is_closed(listen, finished):
    peer = await listen([CHUNKED, HANG])
    peer.endpoint.release(await peer.endpoint.post("/", b"", b"", soon()), finished)
    await until(peer.hung_up.is_set)


@pytest.mark.parametrize("secure", [False, True])
async def test_a_slow_reader_holds_the_server_up_and_does_not_time_out(listen, certify, secure):
    block, count = b"x" * 2**20, 48
    head = OK + b"content-length: %d\r\n\r\n" % (count * len(block))
    peer = await listen([head, *[block] * count], tls=certify("127.0.0.1") if secure else None)
    connection = await peer.endpoint.post("/", b"", b"", soon(0.5))
    await asyncio.sleep(0.6)
    assert connection.received < 2 * len(block)
    assert len(await connection.read_all(soon())) == count * len(block)
    peer.endpoint.release(connection, finished=True)
    assert peer.endpoint.idle


async def test_a_deadline_moves_both_ways(listen):
    more = asyncio.Event()
    peer = await listen([CHUNKED, more, b"1\r\nx\r\n", HANG])
    connection = await peer.endpoint.post("/", b"", b"", soon(0.5))
    asyncio.get_running_loop().call_later(0.6, more.set)
    assert await connection.read(soon(3600)) == b"x"
    assert (await fault_of(connection.read(soon(0.01)))).code == "backend_timeout"


LONG = b"".join(b"line %d\n" % number for number in range(30_000))
COMPRESSED = {
    "gzip": ("gzip", gzip.compress(LONG)),
    "another spelling": (" X-GZip", gzip.compress(LONG)),
    "several members": ("gzip", gzip.compress(LONG[:9]) + gzip.compress(LONG[9:])),
    "deflate": ("deflate", zlib.compress(LONG)),
    "deflate with no header": ("deflate", zlib.compress(LONG, wbits=-15)),
    "identity": ("identity", LONG),
}


def encoded(encoding, size=None):
    length = b"" if size is None else b"content-length: %d\r\n" % size
    return OK + b"content-encoding: %s\r\n%s\r\n" % (encoding.encode(), length)


@pytest.mark.parametrize("name", COMPRESSED)
async def test_a_compressed_reply_and_a_plain_one_after_it(listen, client, name):
    encoding, body = COMPRESSED[name]
    pieces = [body[:1], body[1:2], body[2:-5], body[-5:]]
    peer = await listen([encoded(encoding, len(body)), *pieces], [HELLO])
    assert await client(peer.endpoint) == (200, LONG)
    assert await client(peer.endpoint) == (200, b"hello")


async def test_each_flushed_part_of_a_stream_is_read_as_it_comes(listen):
    packer, more = zlib.compressobj(wbits=31), asyncio.Event()
    first = packer.compress(b"first") + packer.flush(zlib.Z_SYNC_FLUSH)
    rest = packer.compress(b"second") + packer.flush()
    peer = await listen([encoded("gzip") + first, more, rest, CLOSE])
    connection = await peer.endpoint.post("/", b"", b"", soon())
    assert await connection.read(soon()) == b"first"
    more.set()
    assert await connection.read_all(soon()) == b"second"


@pytest.mark.parametrize(
    "body",
    [gzip.compress(LONG)[:-4], gzip.compress(LONG)[:-8] + bytes(8), LONG],
    ids=["cut short", "wrong checksum", "not compressed"],
)
async def test_a_damaged_reply(listen, client, body):
    peer = await listen([encoded("gzip", len(body)) + body])
    assert "damaged" in (await fault_of(client(peer.endpoint))).message


@pytest.mark.parametrize("encoding", ["br", "zstd", "gzip, br"])
async def test_an_encoding_that_cannot_be_read_is_named(listen, client, encoding):
    peer = await listen([encoded(encoding, 2) + b"{}"])
    fault = await fault_of(client(peer.endpoint))
    assert "compressed in a way" in fault.message and encoding in fault.detail


async def test_a_small_reply_cannot_inflate_without_bound(listen, client, monkeypatch):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 1_000_000)
    peer = await listen([encoded("gzip") + gzip.compress(bytes(20_000_000)), HANG])
    assert "too large" in (await fault_of(client(peer.endpoint))).message


async def test_a_stream_inflates_in_small_pieces_and_not_past_its_deadline(listen):
    peer = await listen([encoded("gzip") + gzip.compress(b"\n" * 20_000_000), HANG])
    connection = await peer.endpoint.post("/", b"", b"", soon())
    assert await connection.read(soon()) == b"\n" * 65536
    assert (await fault_of(connection.read(soon(-1)))).code == "backend_timeout"
