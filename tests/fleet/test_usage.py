"""A request's tokens are counted once. The reply, the log, the metrics and the limit agree."""

import itertools
import json

import pytest

from tests.support.backends.script import NAN, Fault, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.served import PLAIN, Served, serve
from tests.support.waiting import eventually

DIGITS = {"type": "regex", "value": "[0-9]+"}
# Under a limit of one a minute, a token takes a minute to drain.
KEYS = [{"name": f"k{n}", "key": f"secret-{n}", "tokens_per_minute": 1} for n in range(30)]
UNUSED = itertools.count()


@pytest.fixture(scope="module")
def running():
    settings = PLAIN | {"cache": "all", "log_format": "json"}
    keys = [*KEYS, {"name": "free", "key": "free-secret"}]
    with serve(
        Tgi(), headers={"authorization": "Bearer free-secret"}, keys=keys, **settings
    ) as one:
        yield one


class Counted(Served):
    """A caller with a key of its own, who makes one request."""

    def __init__(self, running):
        running.fresh()
        number = next(UNUSED)
        headers = {"authorization": f"Bearer secret-{number}"}
        super().__init__(running.gateway, running.backend, headers=headers)
        self._name, self._before = f"k{number}", self._metrics()

    def _metrics(self):
        kinds = ("prompt", "completion")
        return [self.gateway.metric("gateway_tokens_total", kind=kind) for kind in kinds]

    def count(self):
        """The tokens of prompt and answer, once all three places are seen to agree on them."""
        mine = f'"caller":"{self._name}"'
        lines = eventually(lambda: [one for one in self.gateway.stdout.split("\n") if mine in one])
        line = json.loads(lines[0])
        logged = line["prompt_tokens"], line["completion_tokens"]
        assert tuple(a - b for a, b in zip(self._metrics(), self._before, strict=True)) == logged
        reset = self.complete(max_tokens=10**6).headers["x-ratelimit-reset-tokens"]
        assert round(float(reset.removesuffix("s")) / 60) == sum(logged)
        return logged

    @property
    def prompt_tokens(self):
        return len(self.backend.calls[0].prompt_ids)


@pytest.fixture
def served(running):
    return Counted(running)


@pytest.mark.parametrize("stream", [False, True])
def test_several_choices(served, stream):
    assert served.chat(n=3, stream=stream).counts == served.count() == (served.prompt_tokens, 9)


@pytest.mark.parametrize("cache", ["", "no-store"])
def test_an_abandoned_stream(served, cache):
    served.backend.play(*[" la"] * 200, Gate())
    with served.open_stream(headers={"cache-control": cache}) as stream:
        stream.read_text(" la" * 200)
    assert served.count() == (served.prompt_tokens, 200)


def test_a_refusal_after_three_generations(served):
    served.backend.play("no", "t a number")
    assert served.chat(response_format=DIGITS).failure == (422, "format_violation")
    assert served.count() == (served.prompt_tokens, 9)


def test_a_retried_format_counts_as_its_answer(served):
    served.backend.play_each(["no", "t a number"], ["12"])
    assert served.chat(response_format=DIGITS).counts == served.count() == (served.prompt_tokens, 2)


@pytest.mark.parametrize("ending", [Fault.ERROR, Token("!", NAN)])
def test_a_stream_that_fails_midway(served, ending):
    served.backend.play("Hello", " world", ending)
    assert served.chat(stream=True).error
    assert served.count() == (served.prompt_tokens, 2)


def test_a_failure_before_any_token(served):
    served.backend.play(Fault.ERROR)
    assert served.chat().status == 502
    assert served.count() == (0, 0)
