"""SGLang 1.0's /generate, as its source reads."""

import json
import math
from types import MappingProxyType

from tests.support.backends.base import Backend, Refusal, finite, utf8_decoder
from tests.support.backends.script import Fault, Token
from tests.support.model import VOCABULARY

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
}


def _invalid(message):
    return Refusal(400, {"error": {"message": message}})


def _aborted(status, message):
    return Refusal(status, {"object": "error", "message": message, "type": "", "code": status})


def _triple(token):
    return [finite(token.logprob), token.id, token.utf8.decode(errors="replace")]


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

    def __init__(self, *, incremental=False, adapters=(), path=None, flags=None, **options):
        """`flags` overrides fields of /server_info. By default `path` is the model's folder."""
        super().__init__(**options)
        self.incremental = incremental
        self.adapters = adapters
        self.path = path or str(self.model.folder)
        self.flags = flags or {}
        self.weight_version = "default"

    def reset(self):
        super().reset()
        self.tokens_per_record = 1
        self.finish_reason = None  # replaces the true one
        self.truncates_to = None  # as under --allow-auto-truncate
        self.reserved = 0  # tokens that speculative decoding takes from the context

    def routes(self):
        return {
            "GET /model_info": self._model_info,
            "GET /server_info": self._server_info,
            "GET /v1/models": self._models,
            "GET /api/tags": lambda body: {"models": [{"name": "tiny", "digest": "sha256:0"}]},
            "POST /tokenize": self._tokenize,
            "POST /detokenize": self._detokenize,
        }

    async def handle(self, exchange):
        assert exchange.path != "/health", "it generates a token, and takes a second"
        await super().handle(exchange)

    async def refuse(self, refusal, exchange, call=None):
        body = refusal.body
        if not (call and call.stream) or isinstance(body.get("error"), str):
            return await super().refuse(refusal, exchange)
        if "error" in body:
            record = {"error": body["error"] | {"type": "invalid_request_error", "code": 400}}
        else:
            reason = {"type": "abort", "message": body["message"], "status_code": refusal.status}
            record = {"text": "", "output_ids": [], "meta_info": {"finish_reason": reason}}
        await exchange.send_event(record)
        return await exchange.send_chunk("data: [DONE]\n\n", last=True)

    def understand(self, call):
        given = call.body.get("sampling_params", {})
        if unknown := given.keys() - _PARAMETERS:
            raise Refusal(400, {"error": f"sampling_params: unknown field {min(unknown)}"})
        for name in _CONSTRAINTS:
            if not isinstance(given.get(name, ""), str):
                raise Refusal(400, {"error": f"sampling_params.{name}: expected a string"})
        call.stream = call.body.get("stream", False)
        call.prompt_ids = call.body.get("input_ids") or self.model.encode(call.body["text"])
        assert max(call.prompt_ids) < len(VOCABULARY), "nothing checks this before the GPU does"
        call.prompt_ids = call.prompt_ids[: self.truncates_to]
        call.prompt = self.model.decode(call.prompt_ids)
        call.sampling = {name: given.get(name, value) for name, value in _PREFERRED.items()}
        self._check_values(call, given)
        call.sampling["top_k"] = max(0, call.sampling["top_k"])
        call.sampling["logit_bias"] = {int(k): v for k, v in given.get("logit_bias", {}).items()}
        call.greedy = call.sampling["temperature"] < 1e-6 or call.sampling["top_k"] == 1
        call.seed = given.get("sampling_seed")
        call.stops = given.get("stop", [])
        call.grammar = _grammar(given)
        call.max_tokens = self._limit(len(call.prompt_ids), given.get("max_new_tokens", 128))

    async def generate(self, call, tokens, exchange):
        if call.stream:
            exchange.begin_stream()
        given = call.body["sampling_params"]
        decoder, output, text, shown, sent = utf8_decoder(), [], "", "", (0, 0)
        async for token in tokens:
            output.append(token)
            if not (token.special and given.get("skip_special_tokens", True)):
                text += decoder.decode(token.utf8)
            if reason := self._finish_reason(call, output):
                text = _trimmed(text + decoder.decode(b"", final=True), reason, given)
            elif not call.stream or len(output) % self.tokens_per_record:
                continue
            first, characters = sent
            shown = shown if decoder.getstate()[0] else text  # it waits for a whole character
            meta = {"id": "1", "finish_reason": reason and (self.finish_reason or reason)}
            meta |= {"prompt_tokens": len(call.prompt_ids), "completion_tokens": len(output)}
            meta |= _logprobs(call, output[first:])
            ids = [one.id for one in output[first:]]
            record = {"text": shown[characters:], "output_ids": ids, "meta_info": meta}
            if not call.stream:
                return await exchange.send_json(200, record)
            await exchange.send_event(record)
            sent = (len(output), len(shown)) if self.incremental else sent
            if reason:
                return await exchange.send_chunk("data: [DONE]\n\n", last=True)
        return None

    def _finish_reason(self, call, output):
        # Stops are matched on text that still has its special tokens.
        longest = max((len(stop.encode()) for stop in call.stops), default=0)
        tail = b"".join(token.utf8 for token in output[-longest - 1 :]).decode(errors="replace")
        if matched := [stop for stop in call.stops if stop in tail]:
            call.ended_at_stop = True
            return {"type": "stop", "matched": matched[0]}
        last = output[-1]
        if last.ends or last.id in call.body["sampling_params"].get("stop_token_ids", ()):
            return {"type": "stop", "matched": last.id}
        return {"type": "length", "length": len(output)} if len(output) == call.max_tokens else None

    def _check_values(self, call, given):
        for name, (low, high) in _RANGES.items():
            if name in given and not low <= given[name] <= high:
                raise _invalid(f"{name} must be in [{low}, {high}], got {given[name]}.")
        if given.get("top_k") == 0:
            raise _invalid("top_k must be -1 (disable) or at least 1, got 0.")
        if len(given.get("stop", ())) > 32:
            raise _invalid("At most 32 stop strings are allowed.")
        if (adapter := call.body.get("lora_path")) and adapter not in self.adapters:
            raise _invalid(f"Got LoRA adapter that has never been loaded: {adapter}")

    def _limit(self, size, asked):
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

    def _tokenize(self, body):
        ids = self.model.encode(body["prompt"], body.get("add_special_tokens", True))
        return {"tokens": ids, "count": len(ids), "max_model_len": self.context}

    def _detokenize(self, body):
        assert body.get("skip_special_tokens") is False, "special tokens would be lost"
        return {"text": self.model.decode(body["tokens"])}

    def _model_info(self, body):
        info = {"model_path": self.path, "tokenizer_path": self.path, "served_model_name": "tiny"}
        return info | {"is_generation": True, "weight_version": self.weight_version}

    def _server_info(self, body):
        info = {"version": "1.0.1", "dtype": "auto", "revision": None}
        info |= {"max_req_len": self.context, "max_req_input_len": self.context - self.least_room}
        info |= {"speculative_algorithm": None, "enable_deterministic_inference": False}
        return info | {"incremental_streaming_output": self.incremental} | self.flags

    def _models(self, body):
        cards = [{"id": "tiny", "root": "tiny", "parent": None, "max_model_len": self.context}]
        cards += [{"id": name, "parent": "tiny", "max_model_len": None} for name in self.adapters]
        return {"object": "list", "data": [card | {"owned_by": "sglang"} for card in cards]}


def _grammar(given):
    """A regex or EBNF as its text; a schema or structural tag as JSON."""
    if len(given.keys() & _CONSTRAINTS) > 1:
        raise _invalid("Only one of json_schema, regex, ebnf, or structural_tag can be set.")
    encoded = given.get("json_schema") or given.get("structural_tag") or "null"
    return given.get("regex") or given.get("ebnf") or json.loads(encoded)


def _trimmed(text, reason, given):
    stop = reason.get("matched")
    if not isinstance(stop, str) or stop not in text:
        return text
    return text[: text.index(stop) + (len(stop) if given.get("no_stop_trim") else 0)]


def _logprobs(call, output):
    if not call.body.get("return_logprob"):
        return {}
    assert call.body["return_text_in_logprobs"], "tokens would come with no text"
    top, ids, prompt = call.body.get("top_logprobs_num", 0), call.prompt_ids, []
    if call.body.get("logprob_start_len") == 0:
        prompt = [Token(VOCABULARY[id], -at or math.nan, forced_id=id) for at, id in enumerate(ids)]
    meta = {}
    for side, tokens in (("input", prompt), ("output", output)):
        meta[f"{side}_token_logprobs"] = [_triple(token) for token in tokens]
        if top:
            rows = [[_triple(one) for one in token.alternatives(top)] for token in tokens]
            meta[f"{side}_top_logprobs"] = [None, *rows[1:]] if tokens is prompt and rows else rows
    return meta
