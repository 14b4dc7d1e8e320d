"""The fields in which a response repeats its request.

Where OpenAI and Open Responses allow different values, these are ones that both allow.
"""

from gateway.api.fields import ANY_OBJECT
from gateway.api.openai.responses.request import ResponsesBody
from gateway.api.openai.responses.tools import Toolbox
from gateway.api.openai.tools import names_one
from gateway.core.request import Format, Json, Request, Tools

_EFFORTS = {"minimal": "low", "max": "xhigh"} | {
    level: level for level in ("none", "low", "medium", "high", "xhigh")
}
_UNSET_IN_TOOL = {"type": "function", "description": None, "parameters": None, "strict": None}


def repeated_fields(body: ResponsesBody, request: Request, toolbox: Toolbox) -> Json:
    extra = body.model_extra or {}
    labels = {name: extra.get(name) for name in ("safety_identifier", "prompt_cache_key")}
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": None,
        "tools": [_UNSET_IN_TOOL | function for function in toolbox.functions],
        "tool_choice": _choice(body.tool_choice, request.tools),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": _format(body, request.format)},
        "reasoning": {"effort": _EFFORTS.get(request.reasoning_effort or ""), "summary": None},
        "top_logprobs": body.top_logprobs or 0,
        "truncation": "disabled",
        "previous_response_id": None,
        "background": False,
        "service_tier": "default",
        "metadata": body.metadata or {},
        **{name: one if isinstance(one, str) else None for name, one in labels.items()},
    }


def _choice(given: object, tools: Tools | None) -> object:
    if not isinstance(given, dict):
        return given or "auto"
    if tools is None:
        return "none"
    allowed = [{"type": "function", "name": function["name"]} for function in tools.allowed]
    if names_one(given) and len(allowed) == 1:
        return allowed[0]
    mode = "required" if tools.required else "auto"
    return {"type": "allowed_tools", "mode": mode, "tools": allowed}


def _format(body: ResponsesBody, format: Format | None) -> Json:
    asked = body.text and body.text.format
    given = (asked.model_extra or {}) if asked else {}
    if format is None or format.schema is None:
        return {"type": "text"}
    if asked and asked.type == "json_object" and format.schema == ANY_OBJECT:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "name": str(given.get("name") or "response"),
        "description": format.description or "",
        "schema": format.schema,
        "strict": given.get("strict") is True,
    }
