"""Real llama-server in the ways that operators start it, on the probe model."""

import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.live import probe_gguf, probe_model
from tests.live.probe_model import CHINESE
from tests.support.agents import THINKER, bare_call, tools, turn
from tests.support.gateway import environment, run_gateway
from tests.support.programs import program
from tests.support.served import Served
from tests.support.waiting import eventually

COUNTED = " one two three four five"
CALLER_TEMPLATE = THINKER + "]"  # after which the probe model gives its answer


def caller(folder):
    """The probe model, answering with a call between two control tokens."""
    markers = {"▁Good": "<tool_call>", ".": "</tool_call>"}
    respelled = markers | {"▁day": bare_call("now").replace(" ", "")}
    return probe_gguf.write(folder / "caller.gguf", respelled, markers.values())


def assert_calls(gateway):
    for stream in (False, True):
        answer = turn(Served(gateway, None), stream, tools=tools(), temperature=0)
        assert answer.outcome == ("", [("now", {})], "tool_calls")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    probe_gguf.write(folder / "probe.gguf")
    caller(folder)
    return folder


@contextmanager
def llama_server(folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    command = [program("llama-server"), "--port", port, "--offline", "--threads", 1, *flags]
    # A router would also list the models in these caches.
    env = environment(dict.fromkeys(["LLAMA_CACHE", "HF_HUB_CACHE"], folder / "cache"))
    with subprocess.Popen(list(map(str, command)), cwd=folder, env=env) as server:
        try:
            eventually(answers, "llama-server's start", 120)
            yield url
        finally:
            server.terminate()  # a router then ends its children


def gateway_for(*args, **options):
    return run_gateway("--cache", "off", "--retries", "0", "--backend", *args, **options)


def test_speculation_fails_only_the_requests_that_want_logprobs(folder):
    with (
        llama_server(folder, "--model", "probe.gguf", "--spec-type", "ngram-simple") as url,
        gateway_for(url) as gateway,
    ):
        served = Served(gateway, None)
        for stream in (False, True):
            asked = {"max_tokens": 26, "temperature": 0, "stream": stream}
            assert served.complete(CHINESE * 6, **asked).outcome == (CHINESE * 2, "length")
            assert (
                "--spec-type" in served.complete(CHINESE * 6, logprobs=2, **asked).error["message"]
            )
            assert served.complete("poison", **asked).failure == (422, "nan_output")
        assert "Start llama-server without --spec-type" in gateway.stderr


def test_a_router_serves_the_chosen_model_or_lists_them(folder):
    with llama_server(folder, "--models-dir", ".") as url:
        with gateway_for(url, ready=False) as gateway:
            listed = "Set backend_model to one of: caller, probe."
            gateway.wait_for(lambda: listed in gateway.stderr, "the list of models")
            assert not gateway.is_ready()
        with gateway_for(url, "--backend-model", "probe") as gateway:
            served = Served(gateway, None)
            assert served.chat(temperature=0).text == "Good day."
            assert served.complete("count", temperature=0, stream=True).text == COUNTED


def test_replicas_with_contexts_of_two_sizes(folder):
    model = ("--model", "probe.gguf", "--parallel", 1)
    with (
        llama_server(folder, *model, "--ctx-size", 4096) as large,
        llama_server(folder, *model, "--ctx-size", 256) as small,
        gateway_for(large, "--backend", small) as gateway,
    ):
        gateway.wait_for(lambda: "(context 256)" in gateway.stderr, "the smaller context")
        served = Served(gateway, None)
        assert {served.chat(f"hi {n}", temperature=0).text for n in range(12)} == {"Good day."}
        assert "limit is 255" in served.complete("]" * 300).error["message"]


def test_markers_that_are_control_tokens_still_make_a_call(folder, tmp_path):
    tokenizer = probe_model.write(tmp_path)  # which does not call them special
    with llama_server(folder, "--model", "caller.gguf") as url:
        for flags in ([], ["--tokenizer", tokenizer], ["--no-nan-check"]):
            with gateway_for(url, "--chat-template", CALLER_TEMPLATE, *flags) as gateway:
                assert_calls(gateway)


def test_a_sampler_that_a_flag_turns_on_does_not_apply(folder):
    # With a probability of 1, XTC rules out the likeliest token.
    flags = ("--xtc-probability", 1, "--xtc-threshold", 1e-4)
    with llama_server(folder, "--model", "probe.gguf", *flags) as url, gateway_for(url) as gateway:
        asked = {"prompt": "count", "n_predict": 1, "temperature": 1, "seed": 1, "min_p": 0}
        bare = httpx.post(f"{url}/completion", json=asked | {"top_p": 1}, trust_env=False)
        assert bare.json()["content"] != " one"
        assert Served(gateway, None).complete("count", max_tokens=1, seed=1).text == " one"
