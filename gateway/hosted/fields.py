"""The fields of a chat call, beside its messages."""

from typing import Any

from msgspec.structs import asdict

from gateway.core.errors import unsupported
from gateway.core.request import Chat, Format, Json, Request, Sampling, Tools

# OpenAI has only the first five. The others go to a server only if the caller gives them.
SAMPLING = (
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed"),
    *("top_k", "min_p", "repetition_penalty"),
)
NEUTRAL = asdict(Sampling())


def chat_of(request: Request) -> Chat:
    """Refuses what would make the answer wrong if it were left out."""
    chat, backend = request.input, "This model's backend has only a chat route"
    if not isinstance(chat, Chat):
        raise unsupported("prompt", f"{backend}. Use /v1/chat/completions.")
    if not chat.add_generation_prompt:
        message = f"{backend}, which cannot continue a message. End with the user's turn."
        raise unsupported("continue_final_message", message)
    if request.format and request.format.regex is not None:
        raise unsupported(request.format.param, f"{backend}, which cannot enforce a regex.")
    if request.adapter:
        raise unsupported("adapter_id", f"{backend}, which cannot choose an adapter.")
    return chat


def fields_of(request: Request, chat: Chat, values: Json) -> Json:
    """`values` are those of sampling that the caller or the model's defaults give."""
    fields = {name: values[name] for name in SAMPLING if name in values}
    for name in SAMPLING[1:]:
        if name in fields and fields[name] == NEUTRAL[name]:
            del fields[name]
    if Sampling(**fields).greedy:
        fields = {name: one for name, one in fields.items() if not name.startswith("top_")}
        fields["temperature"] = 0
    if limit := request.max_tokens or values.get("max_tokens") or request.default_max_tokens:
        fields["max_tokens"] = limit
    if bias := values.get("logit_bias"):
        fields["logit_bias"] = {str(id): amount for id, amount in bias.items()}
    if request.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": request.logprobs}
    if request.reasoning_effort:
        fields["reasoning_effort"] = request.reasoning_effort
    if chat.variables:
        fields["chat_template_kwargs"] = chat.variables
    return fields | (_tool_fields(request.tools) if request.tools else {})


def _tool_fields(tools: Tools) -> Json:
    """Not every server takes a function's name as `tool_choice`, so it is offered alone."""
    fields: Json = {"tools": [{"type": "function", "function": one} for one in tools.allowed]}
    if tools.required:
        fields["tool_choice"] = "required"
    if not tools.parallel:
        fields["parallel_tool_calls"] = False
    return fields


def response_format(format: Format) -> Json:
    if format.schema == {"type": "object"}:
        return {"type": "json_object"}
    described = {"description": format.description} if format.description else {}
    named = {"name": "answer", "schema": format.schema, "strict": _is_closed(format.schema)}
    return {"type": "json_schema", "json_schema": named | described}


def _is_closed(schema: Any) -> bool:
    """OpenAI enforces only a strict schema, whose objects require all their fields and no other."""
    if isinstance(schema, list):
        return all(map(_is_closed, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object":
        required, properties = schema.get("required", []), schema.get("properties", {})
        if schema.get("additionalProperties") is not False or len(required) != len(properties):
            return False
    return all(map(_is_closed, schema.values()))
