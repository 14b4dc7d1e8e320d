"""llama.cpp's server. It leaves out `stop`, which the gateway must never send."""

from dataclasses import replace
from types import MappingProxyType
from urllib.parse import parse_qs

from tests.support.backends.base import Backend, Refusal, finite, utf8_decoder
from tests.support.backends.script import EOS, Fault
from tests.support.model import BOS, END_OF_TURN, VOCABULARY

RANDOM_SEED = 2**32 - 1
_DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "typical_p": 1,
    "repeat_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


def _error(status, kind, message, **extra):
    return Refusal(status, {"error": {"code": status, "message": message, "type": kind, **extra}})


def _invalid(message):
    return _error(400, "invalid_request_error", message)


class LlamaCpp(Backend):
    dialect = "llamacpp"
    generation_paths = ("/completion",)
    open_paths = ("/health", "/v1/models")
    honours = frozenset(
        {"top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
        | {"logit_bias", "ignore_eos"}
    )
    merges_partial_characters = True
    takes_stops = False
    faults = MappingProxyType(
        {
            Fault.ERROR: _error(500, "server_error", "Compute error."),
            Fault.OVERLOADED: _error(503, "unavailable_error", "no slot available"),
            Fault.INVALID: _invalid("Prompt contains invalid tokens"),
        }
    )

    def __init__(self, file="tiny.gguf", build="b9222", drafts=False, flags=None, **options):
        """`drafts` is speculative decoding. `flags` are sampler values from its command line."""
        super().__init__(**options)
        self.file = file
        self.newer = {"b9222": False, "xllamacpp": True}[build]
        self.drafts = drafts
        self.defaults = _DEFAULTS | (flags or {})
        self.loading = False

    def reset(self):
        super().reset()
        self.cached_tokens = 0

    def routes(self):
        if self.loading:
            raise _error(503, "unavailable_error", "Loading model")
        return {
            "GET /health": lambda body: {"status": "ok"},
            "GET /props": self._props,
            "GET /v1/models": self._models,
            "GET /slots": self._slots,
            "POST /tokenize": self._tokenize,
            "POST /detokenize": self._detokenize,
        }

    async def refuse(self, refusal, exchange, call=None):
        if refusal.status == 404:
            refusal = _error(404, "not_found_error", "File Not Found")
        elif refusal.status == 401:
            refusal = _error(401, "authentication_error", "Invalid API Key")
        await super().refuse(refusal, exchange)

    def understand(self, call):
        body = {name: value for name, value in call.body.items() if value is not None}
        assert not body.get("stop"), "llama.cpp loses streamed text when it is given stops"
        assert "%llguidance" not in body.get("grammar", ""), "this aborts builds without it"
        call.grammar = body.get("grammar") or body.get("json_schema")
        assert not (call.grammar and body.get("ignore_eos")), "this aborts the server"
        if "prompt" not in body:
            raise _invalid("[json.exception.out_of_range.403] key 'prompt' not found")
        call.stream = body.get("stream", False)
        call.prompt_ids = self._encode(body["prompt"], add_special=True)
        given = [part for part in body["prompt"] if isinstance(part, int)]
        if not all(0 <= index < len(VOCABULARY) for index in given):
            raise _invalid("Prompt contains invalid tokens")
        call.prompt = self.model.decode(call.prompt_ids)
        call.max_tokens = max(limit, 1) if (limit := body.get("n_predict", -1)) >= 0 else None
        call.sampling = {name: body.get(name, value) for name, value in self.defaults.items()}
        call.sampling["repetition_penalty"] = call.sampling.pop("repeat_penalty")
        call.sampling["logit_bias"] = {
            int(k): v for k, v in dict(body.get("logit_bias", {})).items()
        }
        call.greedy = call.sampling["temperature"] <= 0 or call.sampling["top_k"] == 1
        seed = body.get("seed", RANDOM_SEED) % 2**32
        call.seed = None if seed == RANDOM_SEED else seed
        if (size := len(call.prompt_ids)) >= self.context:
            message = (
                f"request ({size} tokens) exceeds the available context size "
                f"({self.context} tokens), try increasing it"
            )
            sizes = {"n_prompt_tokens": size, "n_ctx": self.context}
            raise _error(400, "exceed_context_size_error", message, **sizes)

    async def generate(self, call, tokens, exchange):
        room = self.context - len(call.prompt_ids)
        decoder, ids, texts, entries = utf8_decoder(), [], [], []
        held = b""
        async for token in _without_end(tokens) if call.body.get("ignore_eos") else tokens:
            if not ids and call.stream and call.body.get("return_progress"):
                await self._send_progress(call, exchange)
            ids.append(token.id)
            hidden = token.special and token.piece not in call.body.get("preserved_tokens", ())
            held += b"" if hidden else token.utf8
            decoder.decode(b"" if hidden else token.utf8)
            # A token that ends inside a character has no event and no entry of its own.
            if not decoder.getstate()[0]:
                texts.append(self._text(held))
                drafted = self.drafts and len(ids) > 1
                entries.append(_entry(token, held, call.body.get("n_probs", 0), drafted))
                if call.stream:
                    scored = [] if drafted else entries[-1:]
                    await exchange.send_event(_record(call, texts[-1], ids, ids[-1:], scored))
                held = b""
            if token.ends or len(ids) in (call.max_tokens, room):
                break
        ending = {"stop_type": "eos" if token.ends else "limit", "truncated": len(ids) == room}
        if call.stream:
            await exchange.send_event(self._last(call, "", ids, [], [], ending), last=True)
        else:
            text = "".join(texts) + held.decode(errors="replace")
            listed = ids if call.body.get("return_tokens") else []
            await exchange.send_json(200, self._last(call, text, ids, listed, entries, ending))

    async def _send_progress(self, call, exchange):
        total = len(call.prompt_ids)
        for done in (self.cached_tokens, total):
            progress = {"total": total, "cache": self.cached_tokens, "processed": done}
            record = _record(call, "", [], [0] if self.newer else [], [])
            await exchange.send_event(record | {"prompt_progress": progress | {"time_ms": 0}})

    def _text(self, utf8):
        text = utf8.decode(errors="replace")
        if text.encode() != utf8 and not self.newer:
            raise _error(500, "server_error", f"Failed to parse input at pos 0: {text}")
        return text

    def _last(self, call, text, ids, listed, entries, ending):
        record = _record(call, text, ids, listed, entries) | ending
        record |= {"stop": True, "id_slot": 0, "model": self.file, "prompt": call.prompt}
        record |= {"stopping_word": "", "tokens_cached": len(call.prompt_ids) + len(ids) - 1}
        if not (wanted := call.body.get("response_fields")):
            return record | {"timings": {"cache_n": self.cached_tokens}}
        record["timings/cache_n"] = self.cached_tokens
        return {name: record[name] for name in wanted if name in record}

    def _encode(self, prompt, add_special, parse_special=True):
        ids = []
        for at, part in enumerate([prompt] if isinstance(prompt, str) else prompt):
            if isinstance(part, str):
                ids += self.model.encode(part, add_special and at == 0, parse_special)
            else:
                ids.append(part)
        return ids

    def _tokenize(self, body):
        options = body.get("add_special", False), body.get("parse_special", True)
        ids = self._encode(body.get("content", []), *options)
        if not body.get("with_pieces"):
            return {"tokens": ids}
        return {"tokens": [{"id": index, "piece": _piece(VOCABULARY[index])} for index in ids]}

    def _detokenize(self, body):
        if not all(0 <= index < len(VOCABULARY) for index in body["tokens"]):
            raise _error(500, "server_error", "vector::_M_range_check")
        return {"content": self.model.decode(body["tokens"])}

    def _props(self, body):
        return {
            "default_generation_settings": {"params": self.defaults, "n_ctx": self.context},
            "total_slots": 4,
            "model_alias": self.file,
            "model_path": f"/models/{self.file}",
            "modalities": {"vision": False, "audio": False},
            "chat_template": self.model.template or "",
            "bos_token": BOS,
            "eos_token": END_OF_TURN,
            "build_info": "b0-unknown" if self.newer else "b1-3c585b3",
        }

    def _slots(self, body):
        return [
            {"id": 0, "n_ctx": self.context, "speculative": self.drafts, "is_processing": False}
        ]

    def _models(self, body):
        meta = {"vocab_type": 2, "n_vocab": len(VOCABULARY), "n_ctx": self.context}
        meta |= {"n_ctx_train": 8192, "n_embd": 576, "n_params": 134515008, "size": 269100288}
        model = {"id": self.file, "object": "model", "created": 1, "owned_by": "llamacpp"}
        return {"models": [{"name": self.file}], "object": "list", "data": [model | {"meta": meta}]}


class Router(LlamaCpp):
    """`llama-server --models-dir`. A request names its model, which is loaded on demand."""

    def __init__(self, names=("tiny", "other"), autoload=True, **options):
        super().__init__(**options)
        self.names = names
        self.autoload = autoload
        self.loaded = set()

    async def handle(self, exchange):
        exchange.path, _, query = exchange.path.partition("?")
        try:
            name = (self.parse(exchange) or {}).get("model") or parse_qs(query).get("model", [""])[
                0
            ]
            if exchange.path == "/props" and not name:
                return await exchange.send_json(200, self._own_props())
            if exchange.path in ("/props", "/slots", "/completion", "/tokenize", "/detokenize"):
                self._route_to(name)
        except Refusal as refusal:
            return await self.refuse(refusal, exchange)
        return await super().handle(exchange)

    def _route_to(self, name):
        if not name:
            raise _invalid("model name is missing from the request")
        if name not in self.names:
            raise _invalid(f"model '{name}' not found")
        if not (self.autoload or name in self.loaded):
            raise _invalid("model is not loaded")
        self.loaded.add(name)
        self.file = name

    def _own_props(self):
        props = {"role": "router", "models_autoload": self.autoload, "build_info": "b1-3c585b3"}
        props |= {"model_alias": "llama-server", "model_path": "none"}
        return props | {"default_generation_settings": {"params": None, "n_ctx": 0}}

    def _models(self, body):
        (loaded,) = super()._models(body)["data"]
        unloaded = {name: value for name, value in loaded.items() if name != "meta"}
        cards = [
            loaded | {"id": name, "status": {"value": "loaded"}}
            if name in self.loaded
            else unloaded | {"id": name, "status": {"value": "unloaded"}}
            for name in self.names
        ]
        return {"object": "list", "data": cards}


async def _without_end(tokens):
    """The end token is ruled out, so the next best is written, and on past the script's end."""
    async for token in tokens:
        yield _next_best(token) if token.ends else token
    while True:
        yield _next_best(EOS)


def _next_best(token):
    return replace(token.alternatives(2)[1], top=(token,))


def _piece(utf8):
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return list(utf8)


def _describe(token, utf8):
    text = utf8.decode(errors="replace")
    # llama.cpp writes the logarithm of zero as the lowest float.
    logprob = finite(max(token.logprob, -3.4028234663852886e38))
    return {"id": token.id, "token": text, "bytes": list(utf8), "logprob": logprob}


def _entry(token, utf8, count, drafted):
    if drafted:
        return _describe(token, utf8) | {"logprob": 0.0, "top_logprobs": []}
    top = [_describe(one, b"" if one.special else one.utf8) for one in token.alternatives(count)]
    return _describe(token, utf8) | {"top_logprobs": top}


def _record(call, text, generated, listed, entries):
    record = {"index": 0, "content": text, "tokens": listed, "stop": False, "id_slot": -1}
    record |= {"tokens_predicted": len(generated), "tokens_evaluated": len(call.prompt_ids)}
    if entries and call.body.get("n_probs"):
        record["completion_probabilities"] = entries
    return record
