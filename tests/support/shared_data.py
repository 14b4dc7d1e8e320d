"""Other people's data, read in place beside the repository when it is there."""

import json
from functools import cache
from pathlib import Path
from typing import Literal

import jsonschema_rs
import pytest
from openai import BaseModel, types
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

FOLDER = Path(__file__).parents[3] / "shared" / "data"
OPENAI_SCHEMAS = FOLDER / "openai-schemas.json"


def shared_file(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is not beside the repository")
    return FOLDER / name


def json_lines(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


class _ErrorResponse(BaseModel):
    error: types.ErrorObject


class _ModelList(BaseModel):
    object: Literal["list"]
    data: list[types.Model]


class _UnfinishedChoice(types.CompletionChoice):
    finish_reason: None


class _CompletionChunk(types.Completion):
    choices: list[types.CompletionChoice | _UnfinishedChoice]


# The `openai` package's type for each name in the published schema.
SDK_TYPES = {
    "CreateChatCompletionResponse": ChatCompletion,
    "CreateChatCompletionStreamResponse": ChatCompletionChunk,
    "CreateCompletionResponse": types.Completion,
    "CompletionChunk": _CompletionChunk,
    "ErrorResponse": _ErrorResponse,
    "ListModelsResponse": _ModelList,
    "Response": Response,
    "ResponseStreamEvent": ResponseStreamEvent,
}


@cache
def _sdk_type(name):
    return TypeAdapter(SDK_TYPES[name])


@cache
def _validator(name):
    definitions = json.loads(OPENAI_SCHEMAS.read_text(encoding="utf-8"))["$defs"]
    if name == "CompletionChunk":
        # The schema forbids nulls that OpenAI itself sends in every chunk but the last.
        name = "CreateCompletionResponse"
        fields = definitions[name]["properties"]
        for owner, key in (
            (fields, "usage"),
            (fields["choices"]["items"]["properties"], "finish_reason"),
        ):
            owner[key] = {"anyOf": [owner[key], {"type": "null"}]}
    return jsonschema_rs.Draft202012Validator({"$defs": definitions, "$ref": f"#/$defs/{name}"})


def check_openai_schema(name, value):
    """Checks `value` against OpenAI's published schema if that is at hand, and its types always."""
    if OPENAI_SCHEMAS.exists():
        _validator(name).validate(value)
    _sdk_type(name).validate_python(value, strict=True)
