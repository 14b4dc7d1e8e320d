"""Errors in Anthropic's shape, and in the words that Claude Code acts on."""

from gateway.core.errors import Code, GatewayError, Overflow
from gateway.core.request import Json

_TYPES: dict[Code, str] = {
    "invalid_api_key": "authentication_error",
    "model_not_allowed": "permission_error",
    "model_not_found": "not_found_error",
    "not_found": "not_found_error",
    "request_too_large": "request_too_large",
    "rate_limit_exceeded": "rate_limit_error",
    "overloaded": "overloaded_error",
    "backend_timeout": "timeout_error",
}


def error_body(error: GatewayError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    message = _overflow(error) if isinstance(error, Overflow) else error.message
    details = {"type": _TYPES.get(error.code, usual), "message": message, "code": error.code}
    return {"type": "error", "error": details}


def _overflow(error: Overflow) -> str:
    """At the first wording Claude Code lowers its limit, and at the second it compacts."""
    tokens = str(error.tokens).removeprefix("at least ")
    if error.wanted:
        figures = f"{tokens} + {error.wanted} > {error.limit}"
        return (
            f"input length and `max_tokens` exceed context limit: {figures}, "
            "decrease input length or `max_tokens` and try again"
        )
    return f"prompt is too long: {tokens} tokens > {error.limit} maximum"
