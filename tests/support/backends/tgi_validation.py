"""What TGI refuses, in its own words: at JSON decoding, in the router, and in a shard."""

import json
import re
import struct

import jsonschema_rs

from tests.support.backends.base import Refusal


def _integer(low, high):
    return lambda value: value is None or (type(value) is int and low <= value < high)


def _number(value):
    return value is None or type(value) in (int, float)


def _flag(value):
    return type(value) is bool


def _strings(value):
    return type(value) is list and all(type(one) is str for one in value)


def _grammar(value):
    return value is None or (type(value) is dict and {"type", "value"} <= set(value))


# Each parameter's type, and the first version that reads it. Others are dropped in silence.
_PARAMETERS = {
    "temperature": (_number, "0.0.0"),
    "top_p": (_number, "0.0.0"),
    "typical_p": (_number, "0.0.0"),
    "repetition_penalty": (_number, "0.0.0"),
    "frequency_penalty": (_number, "1.4.1"),
    "top_k": (_integer(-(2**31), 2**31), "0.0.0"),
    "seed": (_integer(0, 2**64), "0.0.0"),
    "max_new_tokens": (_integer(0, 2**32), "0.0.0"),
    "truncate": (_integer(0, 2**64), "0.0.0"),
    "top_n_tokens": (_integer(0, 2**32), "1.0.3"),
    "stop": (_strings, "0.0.0"),
    "do_sample": (_flag, "0.0.0"),
    "details": (_flag, "0.0.0"),
    "watermark": (_flag, "0.0.0"),
    "decoder_input_details": (_flag, "0.9.0"),
    "return_full_text": (lambda value: value is None or _flag(value), "0.0.0"),
    "grammar": (_grammar, "1.4.1"),
}

# One escape, one character class, or one construct that the shard's regex dialect lacks.
_REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<[=!]|\(\?P=|[$^]", re.DOTALL)
_LACKING = re.compile(r"\\[bBAZ1-9]|\(\?.*|[$^]")
_UNICODE_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*\\[NpPuU]")


def invalid(message):
    return Refusal(422, {"error": f"Input validation error: {message}", "error_type": "validation"})


def shard_error(message):
    error = f"Request failed during generation: Server error: {message}"
    return Refusal(424, {"error": error, "error_type": "generation"})


def _undecodable(where):
    return Refusal(422, f"Failed to deserialize the JSON body into the target type: {where}")


def _float32(number):
    if abs(number) > 3.4e38:
        return number * float("inf")
    return struct.unpack("f", struct.pack("f", number))[0]


def decode(tgi, body):
    """The parameters that this version reads, without nulls."""
    parameters = body.get("parameters", {"do_sample": tgi.since("1.4.0")})
    if type(body.get("inputs")) is not str or type(parameters) is not dict:
        raise _undecodable("inputs")
    given = {}
    for name, (fits, first_version) in _PARAMETERS.items():
        if name in parameters and tgi.since(first_version):
            if not fits(value := parameters[name]):
                raise _undecodable(f"parameters.{name}: invalid")
            if value is not None:
                given[name] = _float32(value) if fits is _number else value
    kinds = {"regex": "0.0.0", "json": "0.0.0", "json_object": "2.1.0", "json_schema": "3.3.0"}
    if "grammar" in given and not tgi.since(kinds.get(given["grammar"]["type"], "99.0.0")):
        raise _undecodable("parameters.grammar.type: unknown variant")
    return given


def check_values(tgi, given, call):
    for name in ("temperature", "repetition_penalty", "top_k", "max_new_tokens", "truncate"):
        if given.get(name, 1) <= 0:
            raise invalid(f"`{name}` must be strictly positive")
    for name in ("top_p", "typical_p"):
        if not 0 < given.get(name, 0.5) < 1:
            raise invalid(f"`{name}` must be > 0.0 and < 1.0")
    if abs(given.get("frequency_penalty", 0)) > 2:
        raise invalid("`frequency_penalty` must be >= -2.0 and <= 2.0")
    if len(call.stops) > (most := tgi.info.get("max_stop_sequences", 4)):
        raise invalid(f"`stop` supports up to {most} stop sequences. Given: {len(call.stops)}")
    if (top := given.get("top_n_tokens", 0)) > tgi.max_top_logprobs:
        raise invalid(f"`top_n_tokens` must be >= 0 and <= {tgi.max_top_logprobs}. Given: {top}")
    if call.stream and given.get("decoder_input_details"):
        raise invalid("`decoder_input_details` == true is not supported when streaming tokens")
    if not call.prompt:
        raise invalid("`inputs` cannot be empty")


def check_grammar(tgi, grammar):
    if grammar is None:
        return
    if not tgi.grammar_support:
        raise invalid("grammar is not supported")
    value = grammar["value"]
    if grammar["type"] == "regex":
        _check_regex(value)
        return
    schema = value["schema"] if grammar["type"] == "json_schema" else value
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise invalid("grammar is not supported")
    if not jsonschema_rs.meta.is_valid({k: v for k, v in schema.items() if k != "$schema"}):
        raise invalid("grammar is not valid: not a JSON schema")
    if "properties" not in schema and tgi.since("2.3.0"):
        raise invalid("grammar is not valid: Grammar must have a 'properties' field")


def _check_regex(pattern):
    """The router lets any regex through. A bad one fails the shard's whole batch."""
    if _UNICODE_ESCAPE.search(pattern):
        raise shard_error("regex module unicode properties are not supported.")
    for part in _REGEX_PART.findall(pattern):
        if _LACKING.fullmatch(part):
            raise shard_error(repr(part))
    try:
        re.compile(pattern)
    except re.error:
        raise shard_error("") from None
