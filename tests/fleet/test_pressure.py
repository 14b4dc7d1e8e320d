"""Too many requests, slow readers and stalled uploads each cost a bounded amount."""

import json
import socket
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.fleet.replicas import Flood, serve_models, several
from tests.support.backends.script import Gate
from tests.support.served import CHAT, NO_CACHE, user
from tests.support.waiting import DEADLINE

MIB = 2**20
TOKENS = 12_000  # 36 MB of text, far more than the sockets' buffers hold


@pytest.fixture(scope="module")
def models():
    listed = {
        "narrow": several(1, max_in_flight=1, max_queue=2, queue_timeout=60, cache="all"),
        "impatient": several(1, max_in_flight=1, queue_timeout=0.2),
        "flood": ([Flood()], {"cache": "all"}),
        "plain": several(1),
    }
    with serve_models(listed, upload_timeout=1, cache_entry_bytes=MIB) as served:
        yield served


def wait_for_queue(served, length):
    served.gateway.wait_for(lambda: served.metric("requests_queued") == length, "the queue")


def wait_for_rest(served):
    wait_for_queue(served, 0)
    served.gateway.wait_for(lambda: not served.gateway.metric("gateway_requests_in_flight"), "rest")


def test_a_full_queue_is_a_429_and_the_queued_go_in_order(models, background, stream):
    served = models["narrow"].fresh()
    served.chat("Cached")
    served.forget()
    gate, answers = served.hold(), []
    for place in range(3):
        answers.append(background(served.complete, f"{place}", stream=stream, headers=NO_CACHE))
        served.wait_for_calls(1)
        wait_for_queue(served, place)
    refused = served.chat("One too many", stream=stream)
    assert (refused.failure, refused.headers["retry-after"]) == ((429, "overloaded"), "1")
    assert served.chat("Cached").cache == "hit"
    gate.open()
    assert [answer.result().text for answer in answers] == ["done"] * 3
    assert [call.prompt for call in served.calls] == ["0", "1", "2"]
    wait_for_rest(served)


def test_a_client_that_leaves_the_queue_frees_its_place(models, stream):
    served = models["narrow"].fresh()
    gate = served.hold()
    with served.unread_chat("Running"):
        served.wait_for_calls(1)
        for number in range(4):
            with served.unread_chat(f"Queued {number}", stream=stream):
                wait_for_queue(served, 1)
            wait_for_queue(served, 0)
    wait_for_rest(served)
    assert len(served.calls) == 1
    gate.open()
    assert served.chat(headers=NO_CACHE).text == "done"


def test_a_long_wait_in_the_queue_is_a_429(models, stream):
    served = models["impatient"].fresh()
    served.hold()
    with served.unread_chat():
        served.wait_for_calls(1)
        assert served.chat(stream=stream).failure == (429, "overloaded")
    wait_for_rest(served)


@contextmanager
def flood_stream(served, text, headers=None, tokens=TOKENS):
    body = served.body({"messages": [user(text)], "stream": True, "max_tokens": tokens})
    with served.gateway.http.stream("POST", CHAT, json=body, headers=headers) as reply:
        yield reply


def read_flood(reply):
    """How many whole tokens came, and the last event."""
    events = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data")]
    choices = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    count = len(text) // len(Flood.PIECE)
    assert text == Flood.PIECE * count
    return count, events[-1]


def memory(served):
    return psutil.Process(served.gateway.process.pid).memory_info().rss


@pytest.mark.parametrize("headers", [NO_CACHE, {}], ids=["uncached", "cached"])
def test_a_slow_reader_slows_its_own_backend_stream(models, headers):
    served = models["flood"].fresh()
    before = memory(served)
    with flood_stream(served, "Slow", headers) as reply:
        served.gateway.wait_for(lambda: served.backend.held_up, "back-pressure")
        assert served.backend.written < TOKENS
        assert memory(served) - before < 40 * MIB
        assert models["plain"].chat().text == "Hello world"
        assert read_flood(reply) == (TOKENS, "[DONE]")
    wait_for_rest(served)


def test_a_slow_reader_does_not_hold_up_those_who_share_its_answer(models):
    served = models["flood"].fresh()
    gate = served.backend.gate = Gate()
    with flood_stream(served, "Shared") as slow, flood_stream(served, "Shared") as fast:
        gate.open()
        assert read_flood(fast) == (TOKENS, "[DONE]")
        count, last = read_flood(slow)
    assert count < TOKENS and json.loads(last)["error"]["code"] == "overloaded"
    assert len(served.calls) == 1
    wait_for_rest(served)


def test_a_slow_reader_that_leaves_frees_its_backend(models):
    served = models["flood"].fresh()
    with flood_stream(served, "Leaving"):
        served.gateway.wait_for(lambda: served.backend.held_up, "back-pressure")
    served.backend.call.wait_for_hang_up()
    wait_for_rest(served)


def read_to_end(connection):
    data = b""
    with suppress(ConnectionResetError):
        while part := connection.recv(65536):
            data += part
    return data


HEAD = f"POST {CHAT} HTTP/1.1\r\nhost: test\r\n".encode()


def test_stalled_uploads_are_closed(models):
    gateway = models["plain"].gateway
    replies = {
        b"": b"",
        HEAD: b"",
        b"GET /healthz HTTP/1.1\r\n\r\n" + HEAD: b"HTTP/1.1 200",
        HEAD + b"content-length: 9\r\n\r\n{": b"HTTP/1.1 408",
        HEAD + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n": b"HTTP/1.1 408",
        b"POST /nowhere HTTP/1.1\r\ncontent-length: 9\r\n\r\n{": b"HTTP/1.1 404",
    }
    connections = {sent: gateway.connect() for sent in replies}
    for sent, connection in connections.items():
        connection.sendall(sent)
    for sent, connection in connections.items():
        with connection:
            assert read_to_end(connection)[:12] == replies[sent], sent
    wait_for_rest(models["plain"])


@pytest.mark.parametrize("start", [HEAD + b"x: ", HEAD + b"content-length: 99999\r\n\r\n"])
def test_a_trickle_does_not_keep_an_upload_open(models, start):
    with models["plain"].gateway.connect() as connection:
        connection.sendall(start)
        connection.settimeout(0.1)
        for _ in range(DEADLINE * 10):
            with suppress(socket.timeout):
                try:
                    connection.sendall(b" ")
                    assert connection.recv(12) in (b"", b"HTTP/1.1 408")
                except ConnectionError:
                    pass
                return
    pytest.fail("the connection stayed open")


@pytest.mark.parametrize(
    "start",
    [HEAD, HEAD + b"transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n"],
    ids=["headers", "trailers"],
)
def test_endless_headers_are_cut_short(models, start):
    with models["plain"].gateway.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(start + b"x: ")
        connection.sendall(b"x" * 24 * MIB)


def test_a_client_that_waits_for_100_continue_gets_it(models):
    served = models["plain"].fresh()
    body = json.dumps(served.body({"messages": [user("Hi")]})).encode()
    with served.gateway.connect() as connection:
        connection.sendall(HEAD + b"expect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(body))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("apart", [False, True])
def test_an_offer_to_upgrade_is_ignored(models, apart):
    served = models["plain"].fresh()
    body = json.dumps(served.body({"messages": [user("Hi")]})).encode()
    head = HEAD + b"connection: Upgrade\r\nupgrade: h2c\r\ncontent-length: %d\r\n\r\n" % len(body)
    with served.gateway.connect() as connection:
        connection.sendall(head if apart else head + body)
        served.gateway.http.get("/healthz")  # so the first part has been read
        last = head.replace(b"Upgrade", b"close, Upgrade") + body
        connection.sendall((body if apart else b"") + last)
        assert read_to_end(connection).count(b"HTTP/1.1 200") == 2
    assert "upgrade" not in served.gateway.output.lower()


@pytest.mark.parametrize("sent", [b"CONNECT / HTTP/1.1\r\n\r\n", b"\x16\x03\x01", b"GET /\xff"])
def test_what_is_no_request_is_a_400(models, sent):
    with models["plain"].gateway.connect() as connection:
        connection.sendall(sent + b" HTTP/1.1\r\n\r\n")
        assert read_to_end(connection)[:12] == b"HTTP/1.1 400"


def test_stray_bytes_after_a_request_do_not_cut_its_reply(models):
    served = models["plain"].fresh()
    gate = served.hold()
    body = json.dumps(served.body({"messages": [user("Hi")]})).encode()
    with served.gateway.connect() as connection:
        connection.sendall(HEAD + b"content-length: %d\r\n\r\n%s" % (len(body), body))
        gate.wait_until_reached()
        connection.sendall(b"\r\n")
        with served.gateway.connect() as later:
            assert read_to_end(later) == b""  # so the upload timeout has passed
        gate.open()
        assert connection.recv(12) == b"HTTP/1.1 200"
