"""/openapi.json, generated from the route table and the request types."""

import re
from collections.abc import Sequence

from pydantic.json_schema import models_json_schema

from gateway.api.anthropic import errors as anthropic
from gateway.api.http.route import Route
from gateway.api.tgi import generate as tgi
from gateway.core.errors import STATUS
from gateway.core.request import Json
from gateway.core.version import __version__

_REFERENCE = "#/components/schemas/{model}"
_DESCRIPTION = (
    "Replies have the shapes of OpenAI's API, or of Anthropic's and TGI's on their routes. Unknown "
    "request fields are accepted and named in x-gateway-ignored, unless the answer would depend "
    "on them. /models/NAME before any route chooses the model."
)
_TEXT = {"type": "string"}
_CODE = _TEXT | {"enum": list(STATUS)}
_REQUEST_ID = {"x-request-id": {"description": "Also in the request's log line.", "schema": _TEXT}}
_ANSWER_HEADERS = {
    "x-cache": {"schema": _TEXT | {"enum": ["hit", "miss", "bypass"]}},
    "x-gateway-ignored": {"description": "Request fields that had no effect.", "schema": _TEXT},
    "x-gateway-adjusted": {"description": "Request fields that were changed.", "schema": _TEXT},
    "x-gateway-fallback": {"description": "The model that stood in.", "schema": _TEXT},
}
_CACHE_HEADERS = [
    {"name": name, "in": "header", "description": meaning, "schema": _TEXT}
    for name, meaning in (
        ("x-use-cache", "0 or false: neither read nor write the cache."),
        ("cache-control", "no-store does the same. no-cache fetches afresh and stores."),
    )
]


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


_ERRORS = {
    "Error": _object(
        error=_object(message=_TEXT, type=_TEXT, param={"type": ["string", "null"]}, code=_CODE)
    ),
    "TgiError": _object(error=_TEXT, error_type=_TEXT, code=_CODE),
    "AnthropicError": _object(
        type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT, code=_CODE)
    ),
}
_ERROR_NAMES: dict[object, str] = {
    tgi.error_body: "TgiError",
    anthropic.error_body: "AnthropicError",
}
_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "keyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(routes: Sequence[Route], keyed: bool) -> Json:
    bodies = dict.fromkeys(route.body for route in routes if route.body)
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=_REFERENCE
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "generate-gateway", "version": __version__, "description": _DESCRIPTION},
        "paths": {route.path: {route.method.lower(): _operation(route, keyed)} for route in routes},
        "components": {
            "schemas": schemas["$defs"] | _ERRORS,
            "securitySchemes": _KEYS,
        },
    }


def _json(name: str) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=name)}}}


def _operation(route: Route, keyed: bool) -> Json:
    generates = route.body is not None and "stream" in route.body.model_fields
    generates &= not route.path.endswith("/input_tokens")  # it takes the body of one that does
    streams = generates and not route.path.endswith("/compact")
    is_cached = generates or route.path in ("/v1/embeddings", "/v1/rerank")
    kinds = [route.reply_type, *["text/event-stream"] * streams]
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    operation: Json = {
        "operationId": "_".join(re.findall(r"\w+", f"{route.method.lower()} {route.path}")),
        "summary": route.summary,
        "security": [{name: []} for name in _KEYS] if keyed and not route.probe else [],
        "parameters": in_path + _CACHE_HEADERS * is_cached,
        "responses": {
            "200": {
                "description": "Success.",
                "headers": _REQUEST_ID | (_ANSWER_HEADERS if is_cached else {}),
                "content": {kind: {} for kind in kinds},
            },
            "default": {
                "description": "An error, whose message says what to change.",
                "headers": _REQUEST_ID,
                "content": _json(_ERROR_NAMES.get(route.error_body, "Error")),
            },
        },
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json(route.body.__name__)}
    return operation
