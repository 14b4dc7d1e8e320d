"""The engine's process: who may use it, and when it starts, restarts and ends."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from gateway.core.errors import SetupError
from gateway.local import DEFAULT_MODEL, child, run_engine
from tests.support.gateway import run_gateway
from tests.support.waiting import eventually

# transformers 5.27 in float32: the greedy answer to "What is 4*2 ?", and each token's logprob.
REFERENCE_TOKENS = [36, 26, 34, 446, 216, 40, 30, 2]
REFERENCE_LOGPROBS = [-0.631, -0.889, -0.001, -0.497, -0.017, -0.008, -0.300, -0.195]
QUESTION = [{"role": "user", "content": "What is 4*2 ?"}]


def engines_of(pid=None):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[-1:] == [child.__file__]:
                found.append(process)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def client(engine):
    headers = {"authorization": f"Bearer {engine.token}"}
    return httpx.Client(base_url=engine.url, headers=headers, timeout=60, trust_env=False)


def answers(engine):
    with suppress(httpx.TransportError), client(engine) as http:
        return http.post("/completion", json={"prompt": "Hi", "n_predict": 1}).is_success
    return False


def test_importing_needs_no_extra():
    code = "import sys, gateway.local; print({'numpy', 'gguf', 'xllamacpp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_converted_model_agrees_with_transformers(tokenizer_path):
    with run_engine(DEFAULT_MODEL) as engine, client(engine) as http:
        prompt = http.post("/apply-template", json={"messages": QUESTION}).json()["prompt"]
        body = {"prompt": prompt, "temperature": 0, "n_predict": 16, "n_probs": 1}
        tokens = http.post("/completion", json=body).json()["completion_probabilities"]
    assert [token["id"] for token in tokens] == REFERENCE_TOKENS
    assert [token["logprob"] for token in tokens] == pytest.approx(REFERENCE_LOGPROBS, abs=0.05)
    assert (engine.name, engine.tokenizer) == (DEFAULT_MODEL, str(tokenizer_path))


def test_it_serves_only_the_holder_of_its_key_and_ends_with_the_block(gguf_path):
    with run_engine(str(gguf_path), 512) as engine, client(engine) as http:
        (process,) = engines_of()
        listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]
        assert http.get("/props").json()["default_generation_settings"]["n_ctx"] == 512
        assert http.get("/").status_code == 404
        del http.headers["authorization"]
        assert http.post("/completion", json={"prompt": "Hi"}).status_code == 401
        assert engine.token not in repr([engine, process.cmdline(), process.environ()])
        assert (engine.name, engine.tokenizer) == (gguf_path.stem, None)
    assert not process.is_running()


def test_it_comes_back_at_the_same_address_once_it_can(gguf_path, tmp_path, caplog):
    model = tmp_path / "model.gguf"
    model.symlink_to(gguf_path)
    with run_engine(str(model), 256) as engine:
        assert answers(engine)
        model.unlink()
        (process,) = engines_of()
        process.kill()
        eventually(lambda: "did not start" in caplog.text, "a failed restart")
        model.symlink_to(gguf_path)
        eventually(lambda: answers(engine), "an answer")
    assert caplog.messages[0] == "The local engine ended (signal 9). Restarting it in 0.5 s."
    assert caplog.messages[1].endswith("Restarting it in 1 s.")
    assert not engines_of()


@pytest.mark.parametrize(
    ("size", "message"),
    [(0, "is not a GGUF file"), (100, "could not load"), (5_000_000, "corrupted or incomplete")],
)
def test_a_cut_file_is_one_line_that_says_what_to_do(gguf_path, tmp_path, capfd, size, message):
    cut = tmp_path / "cut.gguf"
    with gguf_path.open("rb") as whole:
        cut.write_bytes(whole.read(size))
    with pytest.raises(SetupError, match=rf"\A.*{message}.*Download .* again.*\Z"):
        run_engine(str(cut)).__enter__()
    assert capfd.readouterr() == ("", "")
    assert not engines_of()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda one: one.name)
def test_it_ends_with_the_gateway(gguf_path, ending, workers):
    with run_gateway("--local", gguf_path, "--workers", workers) as gateway:
        family = psutil.Process(gateway.process.pid).children(recursive=True)
        (process,) = engines_of(gateway.process.pid)
        try:
            gateway.process.send_signal(ending)
            eventually(lambda: has_ended(process), "the engine's end")
        finally:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def test_ctrl_c_lets_a_running_answer_finish(gguf_path):
    with run_gateway("--local", gguf_path) as gateway:
        (process,) = engines_of(gateway.process.pid)
        # A terminal signals the whole foreground process group.
        assert os.getpgid(process.pid) != os.getpgid(gateway.process.pid)
        stream = gateway.openai.completions.create(
            model="any", prompt="1, 2, 3, 4,", temperature=0, max_tokens=40, stream=True
        )
        next(stream)
        gateway.process.send_signal(signal.SIGINT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        gateway.process.wait(60)
        assert has_ended(process)
        assert "Traceback" not in gateway.output


def test_the_gateway_answers_again_after_a_crash(gguf_path):
    with run_gateway("--local", gguf_path, "--cache", "off") as gateway:
        (process,) = engines_of(gateway.process.pid)
        process.kill()
        body = {"messages": QUESTION, "temperature": 0}
        gateway.wait_for(
            lambda: gateway.http.post("/v1/chat/completions", json=body).is_success, "an answer"
        )
        assert "The local engine ended (signal 9)" in gateway.output
