"""A request's budget for its tools' schemas, at the socket."""

import json

import pytest

from tests.support.agents import THINKER, turn
from tests.support.backends.tgi import Tgi
from tests.support.model import tiny_model
from tests.support.served import PLAIN, serve_many
from tests.unit.test_grammar_budget import DECIMAL, dear, holding


@pytest.fixture(scope="module")
def served():
    with serve_many({"tgi": Tgi(model=tiny_model(THINKER))}, **PLAIN) as fleet:
        yield fleet["tgi"]


def tool(name, schema, strict):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def test_too_many_dear_tools_are_a_400(served):
    answer = served.chat(tools=[tool(f"t{n}", dear(n), True) for n in range(200)])
    assert (answer.status, answer.error["param"]) == (400, "tools")
    assert "fewer strict tools" in answer.error["message"]


def test_a_forced_tool_with_pydantics_decimal_is_served(served):
    schema = holding(price={"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL}]})
    served.backend.play(json.dumps({"name": "pay", "arguments": {"price": "1.50"}}))
    answer = turn(served, False, tools=[tool("pay", schema, False)], tool_choice="required")
    assert answer.outcome == ("", [("pay", {"price": "1.50"})], "tool_calls")
