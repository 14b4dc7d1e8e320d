"""What a client with no gateway sends to each engine, and where it finds the answer.

A dialect's own `encode` would not do: it already asks for all that avoids the failures.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gateway.core.request import Json
from gateway.upstream.dialects.base import Facts


@dataclass(frozen=True, slots=True)
class Ask:
    text: str
    limit: int
    templated: bool = True  # else the engine is welcome to apply a template
    knobs: Json = field(default_factory=lambda: {"temperature": 0})  # every engine's names
    constraint: Json = field(default_factory=dict)
    scored: bool = False
    null: bool = False  # an optional boolean is sent as null


@dataclass(frozen=True, slots=True)
class BareRoute:
    path: str
    body: Callable[[Ask, Facts], Json]
    text: str  # dotted paths into the reply, where * is every item of a list
    finish: str
    logprobs: str


def _tgi(ask: Ask, facts: Facts) -> Json:
    knobs = {name: value for name, value in ask.knobs.items() if value}  # 0 would be refused
    parameters = {"max_new_tokens": ask.limit, "details": True} | knobs | ask.constraint
    return {"inputs": ask.text, "parameters": parameters | _when(ask.null, do_sample=None)}


def _llamacpp(ask: Ask, facts: Facts) -> Json:
    body = {"prompt": ask.text, "n_predict": ask.limit} | ask.knobs | ask.constraint
    return body | _when(ask.scored, n_probs=1) | _when(ask.null, stream=None)


def _vllm(ask: Ask, facts: Facts) -> Json:
    body = {"model": facts.model_id, "prompt": ask.text, "max_tokens": ask.limit} | ask.knobs
    return body | ask.constraint | _when(ask.scored, logprobs=0) | _when(ask.null, stream=None)


def _sglang(ask: Ask, facts: Facts) -> Json:
    parameters = {"max_new_tokens": ask.limit} | ask.knobs | ask.constraint
    body = {"text": ask.text, "sampling_params": parameters}
    return body | {"return_logprob": None if ask.null else ask.scored}


def _ollama(ask: Ask, facts: Facts) -> Json:
    # The context that the gateway asks for, since another would reload the model at every turn.
    options = {"num_predict": ask.limit, "num_ctx": facts.context} | ask.knobs
    body = {"model": facts.model_id, "prompt": ask.text, "raw": ask.templated, "stream": False}
    return (
        body | ask.constraint | {"options": options, "logprobs": None if ask.null else ask.scored}
    )


def _when(wanted: bool, **fields: Any) -> Json:
    return fields if wanted else {}


ENGINES = {
    "tgi": BareRoute(
        "/generate", _tgi, "generated_text", "details.finish_reason", "details.tokens.*.logprob"
    ),
    "llamacpp": BareRoute(
        "/completion", _llamacpp, "content", "stop_type", "completion_probabilities.*.logprob"
    ),
    "vllm": BareRoute(
        "/v1/completions",
        _vllm,
        "choices.*.text",
        "choices.*.finish_reason",
        "choices.*.logprobs.token_logprobs.*",
    ),
    "sglang": BareRoute(
        "/generate",
        _sglang,
        "text",
        "meta_info.finish_reason.type",
        "meta_info.output_token_logprobs.*.0",
    ),
    "ollama": BareRoute("/api/generate", _ollama, "response", "done_reason", "logprobs.*.logprob"),
}


def found_at(path: str, reply: Any) -> list[Any]:
    """Every value at a dotted path. What is missing gives none."""
    values = [reply]
    for name in path.split("."):
        if name == "*":
            values = [one for value in values if isinstance(value, list) for one in value]
        elif name.isdigit():
            values = [value[int(name)] for value in values if isinstance(value, list) and value]
        else:
            values = [value[name] for value in values if isinstance(value, dict) and name in value]
    return values
