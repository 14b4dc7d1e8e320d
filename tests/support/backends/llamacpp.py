"""llama.cpp's server, build b9222. It leaves out `stop`, which the gateway must never send."""

from types import MappingProxyType

from tests.support.backends.base import Backend, Refusal, finite, utf8_decoder
from tests.support.backends.script import Fault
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
        | {"logit_bias"}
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

    def __init__(self, file="tiny.gguf", **options):
        super().__init__(**options)
        self.file = file
        self.loading = False

    def routes(self):
        if self.loading:
            raise _error(503, "unavailable_error", "Loading model")
        return {
            "GET /health": lambda body: {"status": "ok"},
            "GET /props": self._props,
            "GET /v1/models": self._models,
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
        if "prompt" not in body:
            raise _invalid("[json.exception.out_of_range.403] key 'prompt' not found")
        call.stream = body.get("stream", False)
        call.prompt_ids = self._encode(body["prompt"], add_special=True)
        if not all(0 <= index < len(VOCABULARY) for index in call.prompt_ids):
            raise _invalid("Prompt contains invalid tokens")
        call.prompt = self.model.decode(call.prompt_ids)
        call.max_tokens = max(limit, 1) if (limit := body.get("n_predict", -1)) >= 0 else None
        call.sampling = {name: body.get(name, value) for name, value in _DEFAULTS.items()}
        call.sampling["repetition_penalty"] = call.sampling.pop("repeat_penalty")
        call.sampling["logit_bias"] = {
            int(k): v for k, v in dict(body.get("logit_bias", {})).items()
        }
        call.greedy = call.sampling["temperature"] <= 0 or call.sampling["top_k"] == 1
        seed = body.get("seed", RANDOM_SEED) % 2**32
        call.seed = None if seed == RANDOM_SEED else seed
        call.grammar = body.get("grammar") or body.get("json_schema")
        if (size := len(call.prompt_ids)) >= self.context:
            message = (
                f"request ({size} tokens) exceeds the available context size "
                f"({self.context} tokens), try increasing it"
            )
            sizes = {"n_prompt_tokens": size, "n_ctx": self.context}
            raise _error(400, "exceed_context_size_error", message, **sizes)

    async def generate(self, call, tokens, exchange):
        preserved = call.body.get("preserved_tokens", [])
        room = self.context - len(call.prompt_ids)
        decoder, ids, texts, entries = utf8_decoder(), [], [""], []
        held = ""
        async for token in tokens:
            ids.append(token.id)
            held += decoder.decode(
                b"" if token.special and token.piece not in preserved else token.utf8
            )
            # A token that ends inside a character has no event and no entry of its own.
            if not decoder.getstate()[0]:
                texts.append(held)
                entries.append(_entry(token, held, call.body.get("n_probs", 0)))
                if call.stream:
                    await exchange.send_event(_record(call, held, ids, ids[-1:], entries[-1:]))
                held = ""
            if token.ends or len(ids) in (call.max_tokens, room):
                break
        if call.stream:
            record = _record(call, "", ids, [], [])
        else:
            text = "".join(texts) + held + decoder.decode(b"", final=True)
            record = _record(
                call, text, ids, ids if call.body.get("return_tokens") else [], entries
            )
        record |= {"stop": True, "id_slot": 0, "model": self.file, "prompt": call.prompt}
        record |= {"stop_type": "eos" if token.ends else "limit", "stopping_word": ""}
        record |= {"truncated": len(ids) == room}
        if wanted := call.body.get("response_fields"):
            record = {name: record[name] for name in wanted if name in record}
        if call.stream:
            await exchange.send_event(record, last=True)
        else:
            await exchange.send_json(200, record)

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
            "default_generation_settings": {"params": _DEFAULTS, "n_ctx": self.context},
            "total_slots": 4,
            "model_alias": self.file,
            "model_path": f"/models/{self.file}",
            "modalities": {"vision": False, "audio": False},
            "chat_template": self.model.template or "",
            "bos_token": BOS,
            "eos_token": END_OF_TURN,
            "build_info": "b1-3c585b3",
        }

    def _models(self, body):
        meta = {"vocab_type": 2, "n_vocab": len(VOCABULARY), "n_ctx": self.context}
        meta |= {"n_ctx_train": 8192, "n_embd": 576, "n_params": 134515008, "size": 269100288}
        model = {"id": self.file, "object": "model", "created": 1, "owned_by": "llamacpp"}
        return {"models": [{"name": self.file}], "object": "list", "data": [model | {"meta": meta}]}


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


def _entry(token, text, count):
    top = [_describe(one, b"" if one.special else one.utf8) for one in token.alternatives(count)]
    return _describe(token, text.encode()) | {"top_logprobs": top}


def _record(call, text, generated, listed, entries):
    record = {"index": 0, "content": text, "tokens": listed, "stop": False, "id_slot": -1}
    record |= {"tokens_predicted": len(generated), "tokens_evaluated": len(call.prompt_ids)}
    if entries and call.body.get("n_probs"):
        record["completion_probabilities"] = entries
    return record
