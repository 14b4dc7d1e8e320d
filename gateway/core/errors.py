"""Every failure that a caller can see. The code decides the status."""

from typing import Literal

Code = Literal[
    "invalid_request",
    "unsupported_parameter",
    "context_length_exceeded",
    "invalid_api_key",
    "model_not_allowed",
    "admin_required",
    "model_not_found",
    "not_found",
    "method_not_allowed",
    "request_timeout",
    "request_too_large",
    "nan_output",
    "empty_output",
    "format_violation",
    "websocket_unsupported",
    "rate_limit_exceeded",
    "overloaded",
    "internal_error",
    "backend_error",
    "backend_unavailable",
    "backend_timeout",
]

STATUS: dict[Code, int] = {
    "invalid_request": 400,
    "unsupported_parameter": 400,
    "context_length_exceeded": 400,
    "invalid_api_key": 401,
    "model_not_allowed": 403,
    "admin_required": 403,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
    "nan_output": 422,
    "empty_output": 422,
    "format_violation": 422,
    "websocket_unsupported": 426,  # at which Codex turns to HTTP; at any other it tries again
    "rate_limit_exceeded": 429,
    "overloaded": 429,
    "internal_error": 500,
    "backend_error": 502,
    "backend_unavailable": 503,
    "backend_timeout": 504,
}


class GatewayError(Exception):
    """The message says what to change. It holds no traceback, key or backend address."""

    def __init__(
        self, code: Code, message: str, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.code: Code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after

    @property
    def status(self) -> int:
        return STATUS[self.code]


class BackendFault(GatewayError):
    """The backend's failure, not the caller's, so another attempt may succeed.

    `detail` is for the operator's log only: it may name addresses.
    """

    def __init__(
        self, code: Code, message: str, detail: str = "", retry_after: float | None = None
    ) -> None:
        super().__init__(code, message, retry_after=retry_after)
        self.detail = detail


class Unreachable(BackendFault):
    """No connection was made, so the backend never saw the request."""


class BrokenOff(BackendFault):
    """The backend failed after part of an answer, and the answer could not be continued."""


class Overflow(GatewayError):
    """A prompt does not fit the context. A figure is a word where the backend gave none."""

    def __init__(
        self, tokens: int | str, limit: int | str, wanted: int | str, message: str
    ) -> None:
        super().__init__("context_length_exceeded", message)
        self.tokens = tokens
        self.limit = limit
        self.wanted = wanted  # the answer's token limit, if the prompt alone would have fitted


class SetupError(Exception):
    """Something that the operator has to fix: a setting, a file or a missing package."""


def invalid(param: str | None, message: str) -> GatewayError:
    return GatewayError("invalid_request", message, param)


def unsupported(param: str, message: str) -> GatewayError:
    return GatewayError("unsupported_parameter", message, param)


def backend_error(what: str, detail: str = "") -> BackendFault:
    return BackendFault("backend_error", f"The backend {what}. Try again, or see its log.", detail)


def not_ready() -> BackendFault:
    message = "The model's backend has not answered yet. Try again once it has started."
    return BackendFault("backend_unavailable", message, retry_after=1)


def nan_output() -> GatewayError:
    return GatewayError(
        "nan_output",
        "The model produced NaN logprobs, so its output is garbage. Use temperature 0 or a "
        "higher one; if it persists, check the backend's weights, dtype and quantization.",
    )


def prompt_too_long(tokens: int | str, limit: int | str, wanted: int | str = 0) -> GatewayError:
    # LangChain and LiteLLM recognise an overflow by the words "prompt is too long".
    if wanted:
        message = (
            f"The prompt is too long: {tokens} tokens plus {wanted} for the answer exceed the "
            f"context of {limit} tokens. Shorten the prompt or lower the token limit."
        )
    else:
        message = f"The prompt is too long: {tokens} tokens, and the limit is {limit}. Shorten it."
    return Overflow(tokens, limit, wanted, message)
