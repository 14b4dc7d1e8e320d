"""Replies of many long vectors: they are written in pieces, within memory that is taken first."""

import socket
from contextlib import ExitStack

import pytest

from tests.fleet.keyed import keys, message, wait_for_rest
from tests.support.backends.vectors import WideVllm, vector_for
from tests.support.gateway import run_gateway
from tests.support.served import OFFLINE

EMBEDDINGS = "/v1/embeddings"
BUDGET = 32 * 2**20  # a call may take 4 MiB, and 1,024 vectors take as much


@pytest.fixture(scope="module")
def running():
    with WideVllm() as backend:
        settings = {"models": {"wide": {"backends": backend.url}}, "keys": keys(ann={}, bob={})}
        with run_gateway(settings=settings | {"max_memory_bytes": BUDGET}, env=OFFLINE) as gateway:
            gateway.openai.api_key = "secret-bob"
            yield gateway, backend


@pytest.fixture
def gateway(running):
    running[1].reset()
    yield running[0]
    wait_for_rest(running[0])  # so all that was held has been given back


def texts(count, name):
    return [f"{name} {number}" for number in range(count)]


def embed(gateway, inputs, **fields):
    reply = gateway.openai.embeddings.create(model="wide", input=inputs, **fields)
    assert [item.index for item in reply.data] == [*range(len(inputs))]
    assert reply.usage.prompt_tokens == 2 * len(inputs)
    return [item.embedding for item in reply.data]


# A piece holds 11 vectors as numbers, and 47 as base64, which the SDK asks for by itself.
@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
@pytest.mark.parametrize("count", [1, 11, 12, 22, 47, 48, 94, 200])
def test_a_reply_is_whole_wherever_its_pieces_end(gateway, count, fields):
    inputs = texts(count, "Piece")
    assert embed(gateway, inputs, **fields) == [vector_for(one) + WideVllm.REST for one in inputs]


def test_many_vectors_are_shortened(gateway):
    assert embed(gateway, texts(100, "Short"), dimensions=2) == [pytest.approx([0.6, 0.8])] * 100


def test_a_request_that_fits_only_one_call_at_a_time_is_served(gateway):
    inputs = texts(1024, "Many")
    found = embed(gateway, inputs, encoding_format="float")
    assert [vector[:4] for vector in found] == [*map(vector_for, inputs)]


@pytest.mark.parametrize("cached", [False, True])
def test_what_does_not_fit_is_refused_before_any_work(gateway, running, cached):
    bodies = [
        {"model": "wide", "input": texts(1024, "Same" if cached else f"Unread{number}")}
        for number in range(8)
    ]
    if cached:
        gateway.http.post(EMBEDDINGS, json=bodies[0], headers={"x-api-key": "secret-ann"})
        running[1].reset()
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.socket()) for _ in bodies]
        for connection, body in zip(connections, bodies, strict=True):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # small buffers
            connection.connect(("127.0.0.1", gateway.http.base_url.port))
            connection.sendall(message(EMBEDDINGS, body, "ann"))
        statuses = [int(connection.recv(12)[9:]) for connection in connections]
        assert set(statuses) == {200, 429}
        sent = sum(map(len, running[1].batches))
        assert sent == (0 if cached else 1024 * statuses.count(200))
        assert len(embed(gateway, ["Another key"])) == 1
