"""SGLang's /generate. tests/recorded holds it to 1.0.1; older versions follow their source."""

import json
import math
import re
from dataclasses import replace
from types import MappingProxyType

from gateway.upstream.dialects.base import parse_version
from tests.support.backends.base import Backend, Refusal, finite
from tests.support.backends.detokenizer import (
    Detokenizer,
    decode,
    is_byte,
    is_sentencepiece,
    ordinary_pieces,
    vocabulary_of,
)
from tests.support.backends.script import Fault, Token

# What --preferred-sampling-params might hold. It fills in whatever a request leaves out.
_PREFERRED = {
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.05,
    "repetition_penalty": 1.05,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
}
_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (1e-45, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-45, 2),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "sampling_seed": (-(2**63), 2**63 - 1),
}
_CONSTRAINTS = ("json_schema", "regex", "ebnf", "structural_tag")
_PARAMETERS = {
    *(*_RANGES, *_CONSTRAINTS, "top_k", "max_new_tokens", "logit_bias"),
    *("stop", "stop_token_ids", "no_stop_trim", "skip_special_tokens"),
    *("ignore_eos", "min_new_tokens"),
}
_WHOLE_INTERVAL = 50  # an unstreamed answer is still decoded in parts of so many tokens


def _invalid(message):
    return Refusal(400, {"error": {"message": message}})


def _aborted(status, message):
    return Refusal(status, {"object": "error", "message": message, "type": "", "code": status})


class SGLang(Backend):
    dialect = "sglang"
    generation_paths = ("/generate",)
    open_paths = ("/health",)
    honours = frozenset({*_PREFERRED, "logit_bias"} - {"temperature", "top_p"})
    scores_prompts = True
    least_room = 6
    faults = MappingProxyType(
        {
            Fault.ERROR: _aborted(500, "Out of memory even after retracting all other requests"),
            Fault.OVERLOADED: _aborted(503, "The request queue is full."),
            Fault.INVALID: _invalid("Invalid grammar request"),
        }
    )

    def __init__(
        self,
        version="1.0.1",
        *,
        rust=False,
        incremental=False,
        name="tiny",
        adapters=(),
        path=None,
        flags=None,
        **options,
    ):
        """`flags` overrides fields of /server_info. By default `path` is the model's folder."""
        super().__init__(**options)
        self.version = version
        self.rust = rust
        self.incremental = incremental
        self.name = name
        self.adapters = adapters
        self.path = path or str(self.model.folder)
        self.flags = flags or {}
        self.weight_version = "default"

    def reset(self):
        super().reset()
        self.tokens_per_record = 1
        self.record_ends = None  # when its reader lags: the counts of tokens that it is sent
        self.cached_tokens = 0
        self.finish_reason = None  # replaces the true one
        self.truncates_to = None  # as under --allow-auto-truncate
        self.reserved = 0  # tokens that speculative decoding takes from the context

    def since(self, *version):
        return parse_version(self.version) >= version

    def score(self, ids):
        """A `Token` for each prompt position after the first, with its `top` in order."""
        pieces = vocabulary_of(self.model)
        return [Token(pieces[id], -1.0 - at, forced_id=id) for at, id in enumerate(ids[1:])]

    def routes(self):
        routes = {
            "GET /get_model_info": self._model_info,
            "GET /get_server_info": self._server_info,
            "GET /v1/models": self._models,
            "GET /api/tags": lambda body: {"models": [{"name": "tiny", "digest": "sha256:0"}]},
        }
        if self.since(0, 5, 5):
            routes |= {"POST /tokenize": self._tokenize, "POST /detokenize": self._detokenize}
        if self.since(0, 5, 6):
            routes |= {"GET /model_info": self._model_info, "GET /server_info": self._server_info}
        return routes

    async def handle(self, exchange):
        assert exchange.path != "/health", "it generates a token, and takes a second"
        await super().handle(exchange)

    async def refuse(self, refusal, exchange, call=None):
        body = refusal.body or {"detail": "Not Found"}
        if self.rust and refusal.status == 404:
            return await exchange.send(404, "", {})
        if not (call and call.stream) or isinstance(body.get("error"), str):
            return await super().refuse(Refusal(refusal.status, self._plain(body)), exchange)
        if "error" in body:
            kind = {"type": "invalid_request_error", "code": 400, "retryable": False}
            record = {"error": body["error"] | kind}
        else:
            record = _abort_record(body, call.body.get("return_logprob") and not self.rust)
        await exchange.send_event(record)
        return await exchange.send_chunk("data: [DONE]\n\n", last=True)

    def _plain(self, body):
        """A refusal outside a stream. The Rust front end has one shape for all that are 400."""
        error = body if body.get("code") == 400 else body.get("error")
        if error is None or (isinstance(error, str) and not self.rust):
            return body
        message = error if isinstance(error, str) else error["message"]
        return {"error": {"message": message} | ({"code": 400} if self.rust else {})}

    def understand(self, call):
        given = call.body.get("sampling_params", {})
        known = _PARAMETERS if self.since(0, 5, 3) else _PARAMETERS - {"sampling_seed"}
        if unknown := given.keys() - known:
            raise Refusal(400, {"error": f"unknown field `{min(unknown)}`"})
        for name in _CONSTRAINTS:
            if not isinstance(given.get(name, ""), str):
                raise Refusal(400, {"error": f"sampling_params.{name}: expected a string"})
        call.stream = call.body.get("stream", False)
        call.prompt_ids = call.body.get("input_ids") or self.model.encode(call.body["text"])
        size = len(vocabulary_of(self.model))
        assert max(call.prompt_ids) < size, "nothing checks this before the GPU does"
        call.prompt_ids = call.prompt_ids[: self.truncates_to]
        call.prompt = self.model.decode(call.prompt_ids)
        call.sampling = {name: given.get(name, value) for name, value in _PREFERRED.items()}
        self._check_values(call, given)
        if not 0 < call.sampling["top_k"] < 2**30 - 1:  # then it excludes no token
            call.sampling["top_k"] = 0
        call.sampling["logit_bias"] = {int(k): v for k, v in given.get("logit_bias", {}).items()}
        call.greedy = call.sampling["temperature"] < 1e-6 or call.sampling["top_k"] == 1
        call.seed = given.get("sampling_seed")
        call.stops = given.get("stop", [])
        call.grammar = _grammar(given)
        call.max_tokens = self._limit(len(call.prompt_ids), given.get("max_new_tokens", 128))

    async def generate(self, call, tokens, exchange):
        if call.stream:
            exchange.begin_stream()
        reply = _Reply(self, call)
        async for token in tokens:
            reply.add(token)
            count = len(reply.tokens)
            interval = self.tokens_per_record if call.stream else _WHOLE_INTERVAL
            if not reply.reason and count % interval:
                continue
            reply.detokenize()
            if call.stream and (reply.reason or count in (self.record_ends or [count])):
                await exchange.send_event(reply.record())
            if reply.reason and call.stream:
                return await exchange.send_chunk("data: [DONE]\n\n", last=True)
            if reply.reason:
                return await exchange.send_json(200, reply.record())
        return None

    def _check_values(self, call, given):
        for name, (low, high) in _RANGES.items():
            if name in given and not low <= given[name] <= high:
                raise _invalid(f"{name} must be in")
        if given.get("top_k") == 0:
            raise _invalid("top_k must be -1 (disable) or at least 1, got 0")
        if len(given.get("stop", ())) > 32:
            raise _invalid("At most 32 stop strings are allowed.")
        if (adapter := call.body.get("lora_path")) and adapter not in self.adapters:
            raise _invalid(f"LoRA adapter '{adapter}'")
        if given.get("min_new_tokens", 0) > (given.get("max_new_tokens") or math.inf):
            raise _invalid("min_new_tokens must be in [0, max_new_tokens]")
        if re.search(r"(?<!\\)\($", given.get("regex", "")):
            raise _aborted(400, "Failed to compile regex grammar")
        if "ebnf" in given and self.flags.get("grammar_backend") == "outlines":
            raise _aborted(400, "Invalid grammar request")
        if self.flags.get("speculative_algorithm") == "UNO" and call.body.get("return_logprob"):
            raise _aborted(400, "UNO speculative decoding does not support returned logprobs.")

    def _limit(self, size, asked):
        if not self.since(1):
            self._check_old_limits(size, asked or 0)
        if size > (most := self.context - self.least_room):
            raise _invalid(
                f"Input length ({size} tokens) exceeds the maximum allowed length ({most} tokens)."
            )
        room = self.context - size - self.reserved
        if asked is not None and asked > room:
            raise _invalid(
                "Requested token count exceeds the model's maximum context length. This model's "
                f"maximum context length is {self.context} tokens on this server. You requested a "
                f"total of {size + asked} tokens: {size} tokens from the input messages and "
                f"{asked} tokens for the completion."
            )
        return room if asked is None else asked

    def _check_old_limits(self, size, asked):
        if size >= self.context:
            raise _invalid(
                f"The input ({size} tokens) is longer than the model's context length "
                f"({self.context} tokens)."
            )
        if size + asked >= self.context:
            raise _invalid(
                "Requested token count exceeds the model's maximum context length of "
                f"{self.context} tokens. You requested a total of {size + asked} tokens: {size} "
                f"tokens from the input messages and {asked} tokens for the completion."
            )

    def _tokenize(self, body):
        ids = self.model.encode(body["prompt"], body.get("add_special_tokens", True))
        return {"tokens": ids, "count": len(ids), "max_model_len": self.context}

    def _detokenize(self, body):
        assert body.get("skip_special_tokens") is False, "special tokens would be lost"
        return {"text": self.model.decode(body["tokens"])}

    def _model_info(self, body):
        info = {"model_path": self.path, "tokenizer_path": self.path}
        info |= {"served_model_name": self.name} if self.since(1) else {}
        return info | {"is_generation": True, "weight_version": self.weight_version}

    def _server_info(self, body):
        info = {"version": self.version, "dtype": "auto", "revision": None}
        info |= {"max_req_len": self.context, "max_req_input_len": self.context - self.least_room}
        info |= {"speculative_algorithm": None, "enable_deterministic_inference": False}
        info |= {"grammar_backend": "xgrammar", "allow_auto_truncate": False}
        if self.since(0, 5, 10):
            info["incremental_streaming_output"] = self.incremental
        return info | self.flags

    def _models(self, body):
        base = {"id": self.name, "root": self.name, "parent": None, "max_model_len": self.context}
        adapters = [
            {"id": one, "parent": self.name, "max_model_len": None} for one in self.adapters
        ]
        common = {"object": "model", "created": 0, "owned_by": "sglang"}
        return {"object": "list", "data": [card | common for card in (base, *adapters)]}


def _abort_record(refusal, with_logprobs):
    reason = {"type": "abort", "message": refusal["message"], "status_code": refusal["code"]}
    meta = {"id": "1", "finish_reason": reason | {"err_type": "BadRequestError"}}
    meta |= {"prompt_tokens": 1, "completion_tokens": 1, "cached_tokens": 0}
    if with_logprobs:
        meta |= {"input_token_logprobs": [], "output_token_logprobs": []}
    return {"text": "", "output_ids": [2], "meta_info": meta}


def _grammar(given):
    """A regex or EBNF as its text; a schema or structural tag as JSON."""
    if len(given.keys() & _CONSTRAINTS) > 1:
        raise _invalid("Only one of json_schema, regex, ebnf, or structural_tag can be set.")
    encoded = given.get("json_schema") or given.get("structural_tag") or "null"
    return given.get("regex") or given.get("ebnf") or json.loads(encoded)


class _Reply:
    """One answer, and the records that tell it."""

    def __init__(self, engine, call):
        self.tokens = []
        self.reason = None
        self._engine = engine
        self._call = call
        self._given = call.body["sampling_params"]
        self._text = ""
        self._sent_tokens = self._sent_text = 0
        before = [] if engine.rust else ordinary_pieces(engine.model, call.prompt_ids[-5:])
        self._detokenizer = Detokenizer(engine.model, before)

    def add(self, token):
        self.tokens.append(token)
        if not (token.special and self._given.get("skip_special_tokens", True)):
            self._detokenizer.add(token.utf8)
        self.reason = self._finish_reason()

    def _finish_reason(self):
        call, last = self._call, self.tokens[-1]
        # Stops are matched on text that still has its special tokens.
        longest = max((len(stop.encode()) for stop in call.stops), default=0)
        tail = b"".join(one.utf8 for one in self.tokens[-longest - 1 :]).decode(errors="replace")
        if matched := [stop for stop in call.stops if stop in tail]:
            call.ended_at_stop = True
            return {"type": "stop", "matched": matched[0]}
        ends = last.ends or last.id in self._given.get("stop_token_ids", ())
        if ends and not self._given.get("ignore_eos"):  # which covers the caller's ids too
            return {"type": "stop", "matched": last.id}
        count = len(self.tokens)
        return {"type": "length", "length": count} if count == call.max_tokens else None

    def detokenize(self):
        engine = self._engine
        if self.reason:
            self._text = self._trimmed(self._text + self._detokenizer.peek())
        elif not (engine.rust and is_sentencepiece(engine.model) and self._in_a_run_of_bytes()):
            self._text += self._detokenizer.take()

    def _in_a_run_of_bytes(self):
        return is_byte(self.tokens[-1].utf8)

    def _trimmed(self, text):
        stop = self.reason.get("matched")
        if not isinstance(stop, str) or stop not in text:
            return text
        return text[: text.index(stop) + (len(stop) if self._given.get("no_stop_trim") else 0)]

    def record(self):
        engine, call = self._engine, self._call
        new = self.tokens[self._sent_tokens :]
        meta = {"id": "1", "finish_reason": self.reason and (engine.finish_reason or self.reason)}
        meta |= {"prompt_tokens": len(call.prompt_ids), "completion_tokens": len(self.tokens)}
        meta["cached_tokens"] = engine.cached_tokens
        if call.body.get("return_logprob"):
            meta |= self._logprobs(new if engine.since(0, 5, 11) else self.tokens)
        record = {"text": self._text[self._sent_text :], "meta_info": meta}
        if engine.since(0, 5):
            record["output_ids"] = [token.id for token in new]
        if engine.incremental:
            self._sent_tokens, self._sent_text = len(self.tokens), len(self._text)
        return record

    def _logprobs(self, output):
        body, ids, prompt = self._call.body, self._call.prompt_ids, []
        assert body["return_text_in_logprobs"], "tokens would come with no text"
        if body.get("logprob_start_len") == 0:
            first = Token(vocabulary_of(self._engine.model)[ids[0]], math.nan, forced_id=ids[0])
            prompt = [self._clipped(token) for token in (first, *self._engine.score(ids))]
        meta = {}
        for side, tokens in (("input", prompt), ("output", output)):
            meta[f"{side}_token_logprobs"] = list(map(self._triple, tokens))
            if top := body.get("top_logprobs_num"):
                rows = [list(map(self._triple, token.alternatives(top))) for token in tokens]
                meta[f"{side}_top_logprobs"] = (
                    [None, *rows[1:]] if tokens is prompt and rows else rows
                )
        if self._engine.rust and not prompt:
            meta.pop("input_top_logprobs", None)
        return meta

    def _clipped(self, token):
        """It takes the vocabulary's last id for an image's placeholder, and writes 0."""
        pieces = vocabulary_of(self._engine.model)
        last = token.id == len(pieces) - 1
        return replace(token, piece=pieces[0], forced_id=0) if last else token

    def _triple(self, token):
        return [finite(token.logprob), token.id, decode(self._engine.model, [token.utf8])]
