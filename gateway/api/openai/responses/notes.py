"""Input items that are neither messages nor calls, and what the model is told of each."""

from collections.abc import Callable, Iterator

import orjson

from gateway.api.fields import string_at, validate_at
from gateway.api.http.body import Body, List
from gateway.api.openai.messages import text_of
from gateway.core.errors import invalid
from gateway.core.messages import Role, Text
from gateway.core.request import Json

Notes = Iterator[tuple[Role, Text]]

_CIPHERTEXT = "gAAAA"  # how all that OpenAI encrypts begins


class _AgentMessage(Body):
    author: str
    recipient: str
    content: List[Json]


def _agent_message(item: Json, param: str) -> Notes:
    message = validate_at(_AgentMessage, item, param)
    parts = [_plain(one, f"{param}.content[{at}]") for at, one in enumerate(message.content)]
    text = text_of(parts, f"{param}.content")
    yield "user", Text(f"From the agent {message.author} to {message.recipient}:\n{text}")


def _plain(part: Json, param: str) -> Json:
    """Codex passes a call's argument on as encrypted, though the gateway wrote it in the clear."""
    if part.get("type") != "encrypted_content":
        return part
    if (text := string_at(part, "encrypted_content", param)).startswith(_CIPHERTEXT):
        raise invalid(param, f"{param}: only OpenAI can read this. Send the text itself.")
    return {"type": "input_text", "text": text}


def _time(item: Json, param: str) -> Notes:
    yield "developer", Text(f"The time is now {string_at(item, 'current_time', param)}.")


def _deadline(item: Json, param: str) -> Notes:
    yield "developer", Text(f"This turn must end by {string_at(item, 'deadline', param)}.")


def _program(item: Json, param: str) -> Notes:
    yield "assistant", Text(orjson.dumps(item).decode())


def _misplaced_trigger(item: Json, param: str) -> Notes:
    raise invalid(param, f"{param}: a compaction_trigger must be the last item of a response.")


NOTES: dict[str, Callable[[Json, str], Notes]] = {
    "agent_message": _agent_message,
    "current_time_reminder": _time,
    "reasoning_deadline": _deadline,
    "program": _program,
    "compaction_trigger": _misplaced_trigger,
}
