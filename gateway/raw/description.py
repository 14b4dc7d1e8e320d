"""Shows a format to the model. A grammar binds the answer's shape, but cannot say what it means."""

from gateway.core.request import Format
from gateway.raw.model.sandbox import json_text

_ENGINES_OWN = ("guided_", "structured_outputs")  # vLLM does not show these either


def describe(format: Format) -> str:
    """Empty if the format says nothing that its grammar does not."""
    if format.schema is None or format.param.startswith(_ENGINES_OWN):
        return ""
    schema = json_text(format.schema)
    if not (format.description or '"description": "' in schema):
        return ""
    lines = ["Write your answer as JSON that fits this schema.", format.description, schema]
    return "\n".join(filter(None, lines))
