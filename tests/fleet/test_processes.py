"""Worker processes, and the end of a gateway."""

import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.fleet.replicas import Flood, serve_models, several
from tests.support.backends.script import Gate
from tests.support.gateway import COMMAND, run_gateway
from tests.support.served import CHAT, user
from tests.support.waiting import DEADLINE, eventually

CLOSE = {"connection": "close"}


def workers_of(gateway):
    children = psutil.Process(gateway.process.pid).children()
    with suppress(psutil.Error):
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    return []


def clients_of(worker, gateway):
    port = gateway.http.base_url.port
    return [one for one in worker.net_connections() if one.laddr.port == port and one.raddr]


def wait_until_all_serve(gateway, count):
    def all_accept():
        with ExitStack() as stack:
            for _ in range(8):
                connection = stack.enter_context(gateway.connect())
                connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
                assert connection.recv(12) == b"HTTP/1.1 200"
            return sum(bool(clients_of(one, gateway)) for one in workers_of(gateway)) == count

    gateway.wait_for(all_accept, f"{count} workers")


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def served():
    with serve_models({"model": several(1)}, workers=2) as models:
        wait_until_all_serve(models["model"].gateway, 2)
        yield models["model"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers share one socket")
def test_a_burst_of_connections_is_spread_over_the_workers(served):
    gateway = served.gateway
    with ExitStack() as stack:
        connections = [stack.enter_context(gateway.connect()) for _ in range(200)]
        for connection in connections:
            connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert min(len(clients_of(one, gateway)) for one in workers_of(gateway)) >= 60


def test_a_second_gateway_cannot_join_the_workers_port(served):
    port = served.gateway.http.base_url.port
    flags = ["--backend", served.backend.url, "--port", str(port), "--workers", "2"]
    ran = subprocess.run([*COMMAND, "serve", *flags], capture_output=True, timeout=DEADLINE)
    assert ran.returncode == 1 and b"cannot listen" in ran.stderr


def test_every_scrape_shows_the_sum(served):
    served.forget()
    before = served.metric("requests_total")
    gate = served.hold("Hello")
    with ExitStack() as stack:
        streams = [stack.enter_context(served.open_stream(headers=CLOSE)) for _ in range(20)]
        assert {served.gateway.metric("gateway_requests_in_flight") for _ in range(5)} == {20}
        gate.open()
        assert {stream.finish().text for stream in streams} == {"Hellodone"}
    eventually(lambda: served.metric("requests_total") == before + 20, "the sum")
    assert served.metric("replicas", state="healthy") == 1


def test_a_killed_worker_is_replaced_and_no_counter_falls_or_request_fails(served):
    gateway = served.gateway
    served.forget()
    served.hold()
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(served.unread_chat())
        served.wait_for_calls(16)
        before = served.metric("requests_total")
        old = workers_of(gateway)
        victim = max(old, key=lambda worker: len(clients_of(worker, gateway)))
        victim.kill()
        gateway.wait_for(lambda: "A worker ended with status -9" in gateway.stderr, "its end")
    served.forget()
    statuses = Counter()

    def new_worker_serves():
        with httpx.Client(base_url=gateway.url, trust_env=False, verify=False) as client:
            statuses[client.post(CHAT, json={"messages": [user("Hi")]}).status_code] += 1
            return any(clients_of(one, gateway) for one in workers_of(gateway) if one not in old)

    gateway.wait_for(new_worker_serves, "a new worker")
    assert statuses.keys() == {200}
    eventually(lambda: served.metric("requests_total") >= before + statuses[200], "the sum")
    eventually(lambda: not gateway.metric("gateway_requests_in_flight"), "the gauge to fall")


def test_workers_that_die_at_once_are_replaced_ever_later_and_a_signal_does_not_wait(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif '--multiprocessing-fork' in sys.orig_argv: os._exit(3)"
    )
    flags, env = ("--backend", "127.0.0.1:9", "--workers", 2), {"PYTHONPATH": tmp_path}
    with run_gateway(*flags, env=env, ready=False) as gateway:
        gateway.wait_for(lambda: gateway.stderr.count("in 4 s") == 2, "the third deaths")
        gateway.process.terminate()
        assert gateway.process.wait(3) == 0
        pauses = re.findall(r"status 3; starting another in (\d+) s", gateway.stderr)
        assert sorted(pauses) == list("112244")


def test_workers_finish_their_streams_and_end_with_a_killed_supervisor(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed supervisor leaves its folder behind
    with serve_models({"model": several(1)}, workers=2) as models:
        served = models["model"]
        wait_until_all_serve(served.gateway, 2)
        children = psutil.Process(served.gateway.process.pid).children()
        gate = served.hold("Hello")
        with served.open_stream() as stream:
            served.gateway.process.kill()
            eventually(lambda: any(map(ended, children)), "the idle worker's end")
            gate.open()
            assert stream.finish().text == "Hellodone"
        eventually(lambda: all(map(ended, children)), "the workers' end")


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm(workers, background):
    settings = {"workers": workers, "drain_delay": 2, "drain_timeout": 1}
    with serve_models({"model": several(1)}, **settings) as models, ExitStack() as stack:
        served, gateway = models["model"], models["model"].gateway
        if workers > 1:
            wait_until_all_serve(gateway, workers)
        gate = Gate()
        served.play_each(["Hello", gate, " world"], ["Hello", Gate()], [Gate()], ["Late"])
        finishing, endless = (stack.enter_context(served.open_stream()) for _ in range(2))
        unstreamed = background(served.chat)
        served.wait_for_calls(3)
        gateway.process.terminate()
        eventually(lambda: gateway.http.get("/readyz").status_code == 503, "readiness to fail")
        assert gateway.http.get("/healthz").status_code == 200
        assert served.chat().text == "Late"
        gate.open()
        assert finishing.finish().outcome == ("Hello world", "stop")
        cut = endless.finish()
        assert (cut.text_so_far, cut.failure) == ("Hello", (200, "backend_unavailable"))
        assert unstreamed.result().failure == (503, "backend_unavailable")
        assert gateway.process.wait(DEADLINE) == 0
        assert gateway.stdout.count("route=/v1/chat/completions") == 4


def test_after_the_delay_new_requests_are_refused_and_a_second_ctrl_c_does_not_wait():
    with serve_models({"model": several(1)}, drain_timeout=600) as models:
        served, gateway = models["model"], models["model"].gateway
        served.play_each(["Hello", Gate()], ["Late"])
        with served.open_stream() as stream:
            gateway.process.send_signal(signal.SIGINT)
            eventually(lambda: served.chat().status == 503, "a refusal")
            headers = served.chat().headers
            assert (headers["retry-after"], headers["connection"]) == ("1", "close")
            gateway.process.send_signal(signal.SIGINT)
            assert stream.finish().failure == (200, "backend_unavailable")
        assert gateway.process.wait(DEADLINE) == 0


def test_a_large_reply_that_is_read_late_is_not_cut():
    with serve_models({"model": several(1)}, drain_timeout=600) as models:
        served, gateway = models["model"], models["model"].gateway
        served.play("la " * 4_000_000)
        with gateway.http.stream("POST", CHAT, json={"messages": [user("Hi")]}) as reply:
            gateway.process.terminate()
            with pytest.raises(psutil.TimeoutExpired):
                psutil.Process(gateway.process.pid).wait(2)
            assert len(reply.read()) > 12_000_000
        assert gateway.process.wait(DEADLINE) == 0


def test_a_reader_that_never_reads_does_not_hold_up_the_exit():
    with serve_models({"model": ([Flood()], {})}, drain_timeout=0.2) as models:
        served, gateway = models["model"], models["model"].gateway
        with served.unread_chat(stream=True, max_tokens=50_000):
            gateway.wait_for(lambda: served.backend.held_up, "back-pressure")
            gateway.process.terminate()
            assert gateway.process.wait(DEADLINE) == 0
