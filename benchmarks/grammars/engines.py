"""What the gateway sends to each engine, compiled by the library that the engine uses.

Each function takes a format and returns a test of whether a whole text can be written. Libraries
are imported on use, since few environments have them all.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import httpx
import re2

from gateway.core.request import Format
from gateway.grammar import fields

Writable = Callable[[str], bool]


def tgi(format: Format) -> Writable:
    """TGI's regex, matched by RE2: the same language as `interegular` gives, in far less time."""
    options = re2.Options()
    options.max_mem = 1 << 28
    options.never_capture = True  # thousands of groups would take gigabytes to track
    pattern = re2.compile(fields.for_tgi(format)["grammar"]["value"], options)
    return lambda text: bool(pattern.fullmatch(text))


def interegular(format: Format) -> Writable:
    """TGI's regex, as the automaton that the outlines of every TGI release builds."""
    from interegular import parse_pattern

    accepts: Writable = parse_pattern(fields.for_tgi(format)["grammar"]["value"]).to_fsm().accepts
    return accepts


def xgrammar(format: Format) -> Writable:
    """The default backend of vLLM and SGLang."""
    return by_xgrammar(fields.for_vllm(format)["structured_outputs"]["grammar"])


def llguidance(format: Format) -> Writable:
    """Their other backend."""
    from llguidance import grammar_from

    return by_llguidance(grammar_from("ebnf", fields.for_sglang(format)["ebnf"]))


def llamacpp(format: Format) -> Writable:
    """A llama-server must take the grammar, and xgrammar then matches under it."""
    return by_xgrammar(_as_read(fields.for_llamacpp(format)))


def ollama(format: Format) -> Writable:
    """Ollama converts a schema with llama.cpp's code, so a llama-server stands in for it."""
    converted = _as_read({"json_schema": fields.for_ollama(format)["format"]})
    return by_xgrammar(converted.replace("::= |", '::= "" |'))  # xgrammar takes no empty branch


ENGINES = {one.__name__: one for one in (tgi, interegular, xgrammar, llguidance, llamacpp, ollama)}


def _as_read(constraint: dict[str, Any]) -> str:
    """The GBNF that the server at LLAMACPP_URL makes of a request, if it then enforces it."""
    # With no grammar in force, this bias makes it write token 0, which no JSON begins with.
    body = {"prompt": "a", "n_predict": 1, "temperature": 0, "logit_bias": [[0, 100]]}
    url = f"{os.environ['LLAMACPP_URL']}/completion"
    body |= {"return_tokens": True} | constraint
    reply = _client().post(url, json=body).raise_for_status().json()
    if reply["tokens"] == [0]:
        raise ValueError("llama.cpp dropped the grammar")
    return str(reply["generation_settings"]["grammar"])


@cache
def _client() -> httpx.Client:
    return httpx.Client(timeout=120, trust_env=False)


def by_xgrammar(grammar: Any) -> Writable:
    import xgrammar as library

    compiler = library.GrammarCompiler(
        library.TokenizerInfo([]), max_threads=1, cache_enabled=False
    )
    compiled = compiler.compile_grammar(grammar)

    def writable(text: str) -> bool:
        matcher = library.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return bool(matcher.accept_string(text) and matcher.is_terminated())

    return writable


def by_llguidance(grammar: str) -> Writable:
    from llguidance import LLMatcher

    start = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    if start.is_error():
        raise ValueError(start.get_error())

    def writable(text: str) -> bool:
        matcher, tokens = start.deep_copy(), list(text.encode())
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())

    return writable


@cache
def _bytes_as_tokens() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
