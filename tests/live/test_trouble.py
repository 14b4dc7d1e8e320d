"""Callers that leave, and NaN. These come last: NaN can stay in an engine's memory."""

import re

import httpx
import openai
import pytest

from tests.live.probe_model import CHINESE
from tests.support.waiting import eventually

# How many calls an engine says it is running, where it serves /metrics.
RUNNING = re.compile(
    r"^(?:tgi_batch_current_size|vllm:num_requests_running|sglang:num_running_reqs"
    r"|llamacpp:requests_processing)\S* (\S+)$",
    re.MULTILINE,
)


@pytest.mark.unrecorded
def test_a_caller_that_leaves_frees_the_engine(engine):
    def running():
        page = httpx.get(f"{engine.url}/metrics", trust_env=False, timeout=600).text
        return sum(map(float, RUNNING.findall(page)))

    limit = min(3000, engine.info["max_total_tokens"] - 200)
    asked = {"model": "any", "prompt": CHINESE * 12, "max_tokens": limit, "temperature": 0}
    with engine.client.completions.create(**asked, stream=True) as chunks:
        assert next(chunks).choices[0].text
    assert engine.complete("1, 2, 3, count", max_tokens=2).usage.completion_tokens == 2
    eventually(lambda: not running(), "the engine to drop the call", 45)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_is_refused(probe, stream, temperature):
    with pytest.raises(openai.APIError) as refusal:
        probe.complete("count poison", stream, max_tokens=3, temperature=temperature)
    assert refusal.value.code == "nan_output"
