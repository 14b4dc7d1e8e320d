"""The lm-eval commands in docs/evaluation.md, against the real model."""

import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.gateway import REPOSITORY, environment, run_gateway
from tests.support.reference import reference_program
from tests.support.served import OFFLINE

PAGE = (REPOSITORY / "docs" / "evaluation.md").read_text(encoding="utf-8")
DOCUMENTED_URL = "http://127.0.0.1:8000"
MODELS = ("local-completions", "local-chat-completions")
QUESTIONS = 4


def documented(start):
    """The arguments of the page's one command that starts like this."""
    (command,) = re.findall(rf"^{start} .*", PAGE.replace("\\\n", " "), re.MULTILINE)
    return shlex.split(command)[1:]


@pytest.fixture(scope="module")
def gateway(real_model):
    with run_gateway(*documented("gateway serve")[1:], env=OFFLINE) as gateway:
        yield gateway


def evaluate(gateway, model, folder):
    """The score and the answers."""
    command = documented(f"lm_eval --model {model}")
    arguments = [one.replace(DOCUMENTED_URL, gateway.url) for one in command]
    done = subprocess.run(
        [reference_program("lm_eval"), *arguments, "--log_samples", "--output_path", folder],
        cwd=REPOSITORY,
        env=environment(OFFLINE | {"HF_DATASETS_CACHE": folder, "no_proxy": "*"}),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    (results,), (samples,) = folder.glob("*/results_*.json"), folder.glob("*/samples_*.jsonl")
    score = json.loads(results.read_text())["results"]["capitals"]["exact_match,last_name"]
    return score, [json.loads(line)["resps"][0][0] for line in samples.read_text().splitlines()]


def evaluate_both(gateway, folder):
    with ThreadPoolExecutor() as pool:  # lm-eval takes far longer to start than to run
        return list(pool.map(lambda model: evaluate(gateway, model, folder / model), MODELS))


@pytest.mark.timeout(900)
def test_a_task_runs_and_its_second_run_needs_no_backend(gateway, tmp_path):
    first = evaluate_both(gateway, tmp_path / "first")
    for score, answers in first:
        assert len(answers) == QUESTIONS and score > 0
        assert not any("." in answer or "<|" in answer for answer in answers)
    assert gateway.metric("gateway_requests_total", route="/tokenize", status=200) > QUESTIONS
    assert gateway.metric("gateway_cache_total", result="hit") == 0

    (engine,) = psutil.Process(gateway.process.pid).children()
    engine.suspend()  # it can answer no call now
    try:
        assert evaluate_both(gateway, tmp_path / "second") == first
    finally:
        engine.resume()
    requests = 1 + QUESTIONS  # one batch of completions, and a chat for each question
    assert gateway.metric("gateway_cache_total", result="hit") == requests
    assert gateway.metric("gateway_cache_total", result="miss") == requests
