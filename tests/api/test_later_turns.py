"""A turn that reuses the work of earlier ones sends just what it would have sent without."""

import random

import pytest

from tests.support.agents import THINKER
from tests.support.backends.engines import every_engine
from tests.support.model import SPECIAL_TOKENS, tiny_model
from tests.support.served import PLAIN, serve_many, user

PIECES = ["word", " cat", " world", "\n", "  ", "é", "€", "日本", "<", "\ufdd0", *SPECIAL_TOKENS]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("read", "write")]


@pytest.fixture(scope="module")
def fleet():
    models = every_engine(model=tiny_model(THINKER), context=2**17)
    with serve_many(models, **PLAIN, context_length=2**17) as fleet:
        yield fleet


def histories(chance):
    """Each grows out of the last, and now and then an earlier turn is edited."""

    def text():
        pieces = PIECES if chance.random() < 0.3 else PIECES[:8]
        return "".join(chance.choices(pieces, k=chance.randint(1, 1200)))

    messages = [{"role": "system", "content": text()}, user(text())]
    for number in range(8):
        function = {"name": chance.choice(["read", "write"]), "arguments": '{"a": 1}'}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        answer = {"role": "assistant", "content": text()}
        if chance.random() < 0.5:
            result = {"role": "tool", "tool_call_id": call["id"], "content": text()}
            messages += [answer | {"tool_calls": [call]}, result]
        else:
            messages += [answer, user(text())]
        if chance.random() < 0.2:
            chance.choice(messages)["content"] += "!"
        yield messages


def test_the_prompt_and_its_count_are_those_of_a_first_sight(fleet, engine):
    served = fleet[engine]
    for number, messages in enumerate(histories(random.Random(engine))):
        served.backend.reset()
        # Work is reused only within a salt, so a new one is like a new gateway.
        later, first = (
            served.chat(messages=messages, tools=TOOLS, cache_salt=salt)
            for salt in ("session", f"new {number}")
        )
        reused, fresh = served.backend.calls
        assert (reused.prompt_ids, reused.max_tokens) == (fresh.prompt_ids, fresh.max_tokens)
        assert later.counts == first.counts == (len(fresh.prompt_ids), 3)


def test_a_backend_that_tokenizes_is_sent_only_what_is_new(fleet):
    served, asked = fleet["llamacpp"], []
    tokenize = served.backend._tokenize
    served.backend._tokenize = lambda body: asked.append(len(body["content"])) or tokenize(body)
    messages = [user("word " * 1000), {"role": "assistant", "content": "Yes."}] * 10
    served.chat(messages=[*messages, user("One")])
    assert sum(asked) > 50_000
    asked.clear()
    served.chat(messages=[*messages, user("One"), messages[1], user("Two")])
    assert 0 < sum(asked) < 6000
