"""The check of every reply's shape can fail, with OpenAI's published schema and without it."""

import jsonschema_rs
import pydantic
import pytest

from tests.support import shared_data
from tests.support.shared_data import SDK_TYPES, check_openai_schema, shared_file

HEAD = {"id": "a", "created": 1, "model": "m"}
CHOICE = {"index": 0, "logprobs": None, "finish_reason": "stop"}
MESSAGE = {"role": "assistant", "content": "Hi", "refusal": None}
ERROR = {"message": "No.", "type": "server_error", "param": None, "code": None}
MODEL = {"id": "m", "object": "model", "created": 1, "owned_by": "me"}
RESPONSE = {
    **{"id": "a", "object": "response", "created_at": 1, "model": "m", "output": []},
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}},
    **dict.fromkeys(["error", "incomplete_details", "instructions", "temperature", "top_p"]),
}
EVENT = {"type": "response.created", "sequence_number": 0, "response": RESPONSE}


def reply(kind, **choice):
    return HEAD | {"object": kind, "choices": [CHOICE | choice]}


# A right reply, and a wrong one.
REPLIES = {
    "CreateChatCompletionResponse": (
        reply("chat.completion", message=MESSAGE),
        reply("chat.completion", message=MESSAGE, finish_reason="eos"),
    ),
    "CreateChatCompletionStreamResponse": (
        reply("chat.completion.chunk", delta={"content": "Hi"}),
        reply("chat.completion.chunk", delta={"content": "Hi"}, index="0"),
    ),
    "CreateCompletionResponse": (
        reply("text_completion", text="Hi"),
        reply("text_completion", text="Hi", finish_reason=None),
    ),
    "CompletionChunk": (
        reply("text_completion", text="Hi", finish_reason=None),
        reply("text_completion", text=None, finish_reason=None),
    ),
    "ErrorResponse": ({"error": ERROR}, {"error": ERROR | {"code": 500}}),
    "ListModelsResponse": (
        {"object": "list", "data": [MODEL]},
        {"object": "list", "data": [{"id": "m"}]},
    ),
    "Response": (RESPONSE, RESPONSE | {"output": [{"type": "message"}]}),
    "ResponseStreamEvent": (EVENT, EVENT | {"type": "response.begun"}),
}


@pytest.fixture(params=["published schema", "types alone"])
def refusal(request, monkeypatch, tmp_path):
    if request.param == "published schema":
        shared_file(shared_data.OPENAI_SCHEMAS.name)
        return jsonschema_rs.ValidationError
    monkeypatch.setattr(shared_data, "OPENAI_SCHEMAS", tmp_path / "absent.json")
    return pydantic.ValidationError


@pytest.mark.parametrize("name", SDK_TYPES)
def test_a_wrong_reply_fails(refusal, name):
    right, wrong = REPLIES[name]
    check_openai_schema(name, right)
    with pytest.raises(refusal):
        check_openai_schema(name, wrong)
