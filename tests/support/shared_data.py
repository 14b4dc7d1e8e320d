"""Other people's data, read in place beside the repository when it is there."""

import json
from functools import cache
from pathlib import Path

import jsonschema_rs
import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "data"
OPENAI_SCHEMAS = FOLDER / "openai-schemas.json"


def shared_file(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is not beside the repository")
    return FOLDER / name


def json_lines(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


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
    """Checks `value` against OpenAI's published schema, if that is at hand."""
    if OPENAI_SCHEMAS.exists():
        _validator(name).validate(value)
