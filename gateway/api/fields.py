"""Request fields that several routes share."""

from contextlib import suppress
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from gateway.api.http.body import B, Body, List, Whole, deeper_than, validate
from gateway.config.settings import Settings
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.core.request import Format, Json

_IDS_AT_A_TIME = 16 * 1024


def _in_slices(ids: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """One call for millions of ids would hold up every other request."""
    if type(ids) is list and len(ids) > _IDS_AT_A_TIME:
        with suppress(ValidationError):  # the whole list then gives the error its true place
            for start in range(0, len(ids), _IDS_AT_A_TIME):
                checkpoint()
                validate(ids[start : start + _IDS_AT_A_TIME])
            return ids
    return validate(ids)


Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), Whole]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[List[TokenId], WrapValidator(_in_slices)]
Limit = Annotated[int, Field(ge=1, lt=2**31), Whole]
Stop = str | List[str] | None

ANY_OBJECT = {"type": "object"}

_LONGEST_USER = 256

# Labels that ask nothing of the gateway, so they are not named in x-gateway-ignored.
_LABELS = frozenset({"user", "safety_identifier", "prompt_cache_key"})
# Fields that are named there only when they ask for more than the gateway does anyway.
_IDLE_VALUES: Json = {"store": (False,), "service_tier": ("auto", "default", "standard_only")}
_USE_FORMAT = "Use response_format instead."
# Leaving any of these out would make the answer wrong.
_REFUSED = {
    "audio": "Only text is generated.",
    "web_search_options": "The gateway has no hosted tools.",
    "suffix": "Write the model's fill-in-the-middle markers in the prompt instead.",
    "prompt_logprobs": "Use echo with logprobs on /v1/completions.",
    "previous_response_id": "The gateway stores nothing; send the whole conversation.",
    "functions": "Use tools instead.",
    "mcp_servers": "The gateway has no hosted tools.",
    "stop_token_ids": "Give the tokens' text in stop instead.",
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _USE_FORMAT
    ),
    **dict.fromkeys(("structured_outputs", "grammar", "json_schema", "regex", "ebnf"), _USE_FORMAT),
}


def unknown_fields(body: Body) -> tuple[str, ...]:
    """The names of fields that have no effect. Those that the answer depends on are refused."""
    if not body.model_extra:
        return ()
    for name, advice in _REFUSED.items():
        if body.model_extra.get(name) not in (None, "", []):
            raise unsupported(name, f"{name} is not supported. {advice}")
    given = body.model_extra.items()
    return tuple(name for name, value in given if _asks_something(name, value))


def _asks_something(name: str, value: object) -> bool:
    if name == "metadata" and isinstance(value, dict):
        return bool(value.keys() - {"user_id"})
    return not (value is None or name in _LABELS or value in _IDLE_VALUES.get(name, ()))


def end_user(payload: Json) -> str | None:
    """The caller's name for the person behind the request, under any API's field."""
    user = payload.get("safety_identifier") or payload.get("user")
    if not user and isinstance(metadata := payload.get("metadata"), dict):
        user = metadata.get("user_id")
    return str(user)[:_LONGEST_USER] if user and isinstance(user, str | int) else None


def validate_at(shape: type[B], value: object, param: str) -> B:
    """For a part of the body, which is at `param`."""
    if not isinstance(value, dict):
        raise invalid(param, f"{param}: should be an object.")
    try:
        return validate(shape, value)
    except GatewayError as error:
        raise invalid(f"{param}.{error.param}", f"{param}.{error.message}") from None


def string_at(owner: Json, name: str, param: str) -> str:
    if not isinstance(value := owner.get(name), str):
        raise invalid(f"{param}.{name}", f"{param}.{name}: give a string.")
    return value


def template_variables(given: Json | None) -> Json:
    for name in ("messages", "tools", "add_generation_prompt"):
        if given and name in given:
            message = f"chat_template_kwargs: {name} belongs at the top of the request."
            raise invalid("chat_template_kwargs", message)
    return given or {}


def without_stray_schema(payload: Json) -> Json:
    """For the cache key. Entries made with such a field hold answers to the wrong schema."""
    format = payload.get("response_format")
    if not (format and (format.get("json_schema") or {}).get("schema") is not None):
        return payload
    return payload | {"response_format": {n: one for n, one in format.items() if n != "schema"}}


def stops(stop: Stop, settings: Settings, param: str = "stop") -> tuple[str, ...]:
    if stop is None:
        return ()
    listed = [stop] if isinstance(stop, str) else stop
    if len(listed) > settings.max_stops:
        raise invalid(param, f"{param}: at most {settings.max_stops} sequences are allowed.")
    if not all(0 < len(one) <= settings.max_stop_length for one in listed):
        limit = settings.max_stop_length
        raise invalid(param, f"{param}: each sequence must have 1 to {limit} characters.")
    return tuple(dict.fromkeys(listed))


class JsonSchema(Body):
    schema_: Json | None = Field(None, alias="schema")

    @property
    def is_only_named(self) -> bool:
        """With any other field, the schema is more likely misplaced than left out."""
        given = self.model_extra or {}
        return "name" in given and given.keys() <= {"name", "description", "strict"}


class ResponseFormat(Body):
    """OpenAI's shapes, and TGI's with a `value`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: JsonSchema | None = None
    value: str | Json | None = None
    schema_: Json | None = Field(None, alias="schema")

    def format(self, settings: Settings, param: str = "response_format") -> Format | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise invalid(f"{param}.value", f"{param}.value: give the pattern as a string.")
            return Format(regex=self.value, param=param)
        schema = self._value(settings, param)
        if self.type == "json_schema" and schema is not None:  # TGI 3.3 wraps it
            schema = schema.get("schema", schema)
        # Of several, the one in OpenAI's own place counts. Responses has it beside `type`.
        flat, nested = self.schema_, self.json_schema and self.json_schema.schema_
        given = (flat, nested, schema) if param == "text.format" else (nested, flat, schema)
        schema = next((one for one in given if one is not None), None)
        only_named = self.json_schema and self.json_schema.is_only_named
        if schema is None and (self.type == "json_object" or only_named):
            schema = ANY_OBJECT
        if not isinstance(schema, dict):
            field = "schema" if param == "text.format" else "json_schema.schema"
            place = f"{param}.value" if self.type == "json" else f"{param}.{field}"
            raise invalid(place, f"{place}: give a JSON schema, as an object.")
        about = ((self.json_schema or self).model_extra or {}).get("description")
        return Format(schema=schema, param=param, description=about if type(about) is str else None)

    def _value(self, settings: Settings, param: str) -> Any:
        if not isinstance(self.value, str):
            return self.value
        return embedded_object(self.value, f"{param}.value", settings)


def embedded_object(text: str, param: str, settings: Settings) -> Json:
    """A JSON object that came as a string inside the body."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise invalid(param, f"{param}: this string is not valid JSON: {error.msg}.") from None
    if not isinstance(value, dict) or deeper_than(value, settings.max_json_depth):
        raise invalid(
            param, f"{param}: expected an object, {settings.max_json_depth} deep at most."
        )
    return value
