"""A connection needs no key, so what it can make the gateway hold is bounded on its own."""

import asyncio
import json
import signal
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from gateway.api.http.exchange import Exchange
from gateway.config.settings import Settings
from gateway.resources.crowd import Crowd
from tests.fleet.keyed import caller, keys, message, wait_for_rest
from tests.fleet.replicas import serve_models, several
from tests.support.served import CHAT, COMPLETIONS, user

MIB = 2**20
PROBE = b"GET /healthz HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def gateway_model():
    with serve_models({"main": several(1)}) as models:
        yield models["main"]


@pytest.fixture
def served(gateway_model):
    yield gateway_model.fresh()
    wait_for_rest(gateway_model.gateway)


def memory(served):
    return psutil.Process(served.gateway.process.pid).memory_info().rss


def read_replies(connection, count):
    data = b""
    while data.count(b"HTTP/1.1 ") < count or not data.endswith(b"}"):
        part = connection.recv(MIB)
        assert part, data[-300:]
        data += part
    return data.split(b"HTTP/1.1 ")[1:]


def test_pipelined_requests_whose_replies_are_not_read_meet_back_pressure(served):
    before = memory(served)
    with served.gateway.connect() as connection:
        connection.settimeout(1)
        with pytest.raises(TimeoutError):
            connection.sendall(PROBE * (30 * MIB // len(PROBE)))
        assert memory(served) - before < 20 * MIB
        assert served.chat().text == "Hello world"


def test_pipelined_requests_are_answered_in_order(served, background):
    served.play_by(lambda call: [call.prompt[:4]])
    sizes = [10, 3000, 10, 10, 4000, 10] * 10
    bodies = [
        {"prompt": f"{place:04}", "user": "u" * 30 * size} for place, size in enumerate(sizes)
    ]
    with served.gateway.connect() as connection:
        sent = b"".join(message(COMPLETIONS, body, "none") + PROBE * 30 for body in bodies)
        sending = background(connection.sendall, sent)
        replies = read_replies(connection, 31 * len(bodies))
        sending.result()
    assert all(reply.startswith(b"200") for reply in replies)
    texts = [
        json.loads(one.partition(b"\r\n\r\n")[2])["choices"][0]["text"] for one in replies[::31]
    ]
    assert texts == [body["prompt"] for body in bodies]


@pytest.mark.parametrize("behind", [1, 3000])
def test_a_pipelining_client_that_leaves_cancels_its_call(served, stream, behind):
    served.hold("Begun")
    chat = message(CHAT, {"messages": [user("Hi")], "stream": stream}, "none")
    with served.gateway.connect() as connection:
        connection.sendall(chat * 2 + PROBE * behind)
        served.wait_for_calls(1)
    served.calls[0].wait_for_hang_up()
    wait_for_rest(served.gateway)
    assert len(served.calls) == 1


@pytest.fixture
def hasty():
    limited = keys(one={"max_in_flight": 1})
    with serve_models(
        {"main": several(1)}, upload_timeout=2, queue_timeout=60, keys=limited
    ) as all:
        yield all["main"]


def test_waiting_for_the_gateway_is_no_stalled_upload(hasty, background):
    """Neither behind a long reply on the same connection, nor in the key's queue."""
    served = hasty
    gate = served.hold()
    chat = message(CHAT, {"messages": [user("Hi")]}, "one")
    with served.gateway.connect() as connection:
        connection.sendall(chat + chat[:-5])
        gate.wait_until_reached()
        queued = background(caller(served, "one").chat, user="u" * MIB)
        with served.gateway.connect() as later:
            assert later.recv(1) == b""  # so the upload timeout has passed
        with served.gateway.connect() as later:
            assert later.recv(1) == b""
        gate.open()
        connection.sendall(chat[-5:])
        assert [reply[:3] for reply in read_replies(connection, 2)] == [b"200"] * 2
        assert queued.result().text == "done"


def test_a_body_in_tiny_chunks_is_read_whole(served):
    body = json.dumps({"messages": [user("Hi")], "user": "u" * 20_000}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with served.gateway.connect() as connection:
        connection.sendall(
            b"POST %s HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" % CHAT.encode()
        )
        connection.sendall(chunks)
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_thousands_of_tiny_headers_are_refused(served):
    with served.gateway.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\n" + b"a:\r\n" * 2000)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_many_unfinished_heads_are_bounded_together(served):
    before = memory(served)
    with ExitStack() as stack:
        for _ in range(800):
            with suppress(ConnectionError):
                connection = stack.enter_context(served.gateway.connect())
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**18)
                connection.sendall(
                    b"GET /healthz HTTP/1.1\r\n" + b"a: %s\r\n" % (b"b" * 1000) * 120
                )
        large = {"cookie": "c" * 20_000, "connection": "close"}  # left idle, it would be closed
        assert served.chat(headers=large).text == "Hello world"
        assert memory(served) - before < 64 * MIB


def test_past_the_most_idle_connections_the_oldest_is_closed():
    class Member:
        evicted = False

        def evict(self):
            self.evicted = True

    crowd, members = Crowd(open_files=6), [Member() for _ in range(5)]
    for member in members:
        crowd.idle(member)
        crowd.busy(members[0])
    assert [member.evicted for member in members] == [False, True, False, False, False]


def test_a_burst_of_chunked_uploads_is_served(served, background):
    body = json.dumps({"messages": [user("Hi")], "user": "u" * 400_000}).encode()
    head = b"POST %s HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" % CHAT.encode()
    with ExitStack() as stack:
        connections = [stack.enter_context(served.gateway.connect()) for _ in range(200)]
        served.gateway.process.send_signal(signal.SIGSTOP)  # so that it finds them all at once
        try:
            for connection in connections:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
                background(connection.sendall, b"%s%x\r\n%s\r\n0\r\n\r\n" % (head, len(body), body))
        finally:
            served.gateway.process.send_signal(signal.SIGCONT)
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}


async def test_no_heartbeat_lands_inside_a_large_event():
    flowing, sent = asyncio.Event(), []

    async def send(message):
        await flowing.wait()
        sent.append(message.get("body", b""))

    scope, event = {"method": "POST", "headers": []}, b"data: %s\n\n" % (b"x" * 300_000)
    exchange = Exchange(scope, asyncio.Event().wait, send, Settings(heartbeat=0.01), CHAT)
    exchange.watch(heartbeats=True)
    asyncio.get_running_loop().call_later(0.1, flowing.set)
    await exchange.send_event(event)
    exchange.close()
    assert event in b"".join(sent)
