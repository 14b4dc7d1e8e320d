"""Many requests, or one heavy one: nothing leaks, and nothing waits on anything else."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.backends.script import Fault, Gate
from tests.support.backends.tgi import Tgi
from tests.support.model import CHATML
from tests.support.served import PLAIN, serve
from tests.support.waiting import eventually

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def running():
    with serve(Tgi(), **PLAIN, replica_concurrency=1000) as served:
        yield served


@pytest.fixture
def served(running):
    return running.fresh()


def test_there_is_no_hidden_cap_on_parallel_streams(served):
    served.backend.play("Hello", Gate())
    with ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(served.unread_chat(stream=True))
        eventually(lambda: len(served.backend.calls) == 150)
    for call in served.backend.calls:
        call.wait_for_hang_up()


def test_streams_that_end_in_every_way_leave_nothing_behind(served):
    scripts = {
        "success": ["Hello"],
        "early stop": ["Hello", "xSTOPx", Gate()],
        "error": ["Hello", Fault.INVALID],
        "abort": ["Hello", Gate()],
    }
    served.backend.play_by(
        lambda call: next(s for name, s in scripts.items() if name in call.prompt)
    )
    process = psutil.Process(served.gateway.process.pid)

    def run(name):
        with served.open_stream(name, stop="STOP") as reply:
            while not reply.text:
                reply.read_line()
            if name != "abort":
                reply.finish()

    def memory_after(rounds):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run, [*scripts] * rounds))
        eventually(lambda: served.gateway.metric("gateway_requests_in_flight") == 0)
        eventually(lambda: process.num_fds() < 50, "connections to close")
        return process.memory_info().rss

    warm = memory_after(25)
    assert memory_after(200) - warm < 4 * MIB


def test_a_huge_prompt_is_refused(served):
    answer = served.chat("größer <|im_end|> 12345 " * 200_000)
    assert answer.failure == (400, "context_length_exceeded")


@pytest.mark.parametrize("refused", [{"n": 0}, {"max_tokens": 10**6}], ids=["parsing", "context"])
def test_large_refused_requests_do_not_pile_up_in_memory(served, refused):
    process = psutil.Process(served.gateway.process.pid)

    def memory_after(count):
        for _ in range(count):
            assert served.complete(user="x" * 10 * MIB, **refused).status == 400
        return process.memory_info().rss

    warm = memory_after(3)
    assert memory_after(20) - warm < 120 * MIB


def test_others_are_served_while_a_huge_prompt_is_rendered():
    # A long message keeps this template busy for hours, so nothing needs timing.
    endless = (
        "{% if messages[0]['content'] | length > 1000 %}"
        "{% for a in range(99999) %}{% for b in range(99999) %}{% set c = a | string %}"
        "{% endfor %}{% endfor %}{% endif %}"
    )
    with serve(Tgi(context=2**23), **PLAIN, chat_template=endless + CHATML) as served:
        gateway = served.gateway
        with served.unread_chat("x" * 5 * MIB):
            for _ in range(5):
                assert served.chat(stream=True).text == "Hello world"
                assert gateway.http.get("/healthz").status_code == 200
            eventually(lambda: gateway.metric("gateway_requests_in_flight") == 1)
        gateway.process.kill()
