"""/tokenize, /detokenize and /tokenizer_info, in the shapes that evaluation harnesses use."""

from collections.abc import Iterator
from functools import cache, partial
from io import BytesIO
from itertools import islice
from typing import TypeVar

from gateway.api.fields import TokenIds
from gateway.api.http.body import Body, validate
from gateway.api.http.exchange import Exchange
from gateway.api.http.reading import read_json
from gateway.api.service import Service, profile_of
from gateway.config.settings import Key
from gateway.core import large_json
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.raw.model.profile import Profile
from gateway.raw.prompt import Encoder
from gateway.resources.memory import Holding, mebibytes
from gateway.resources.threads import in_thread

# Harnesses tokenize documents longer than the context, but the reply must stay a sane size.
MAX_CHARACTERS = 2**21
MAX_TOKENS = 2**19
_MOST_SPELLED = 4 * MAX_CHARACTERS  # bytes

_ID_BYTES = 40  # in a list
_TGI_TOKEN_BYTES = 64  # as JSON
_TOKENS_AT_A_TIME = 2048

_NO_TOKENIZER = "This model has no tokenizer here. Start the gateway with --tokenizer REPO_OR_DIR."


class ModelBody(Body):
    model: str | None = None


class TokenizeBody(ModelBody):
    prompt: str | None = None
    inputs: str | None = None  # TGI's name, which also asks for TGI's reply
    add_special_tokens: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: TokenIds


B = TypeVar("B", bound=ModelBody)


async def _read(
    shape: type[B], service: Service, exchange: Exchange, key: Key | None
) -> tuple[B, Profile, Encoder]:
    body = await read_json(exchange, service.settings, partial(validate, shape))
    profile = _profile(service, exchange, key, body.model)
    exchange.watch(heartbeats=False)
    return body, profile, Encoder(profile)


def _profile(service: Service, exchange: Exchange, key: Key | None, name: str | None) -> Profile:
    model = service.model(exchange.model_in_path or name or service.catalog.first_name, key)
    exchange.report.model = model.name
    return profile_of(model)


def _knows_tokens(profile: Profile) -> bool:
    """A backend's own route is not enough: a BOS that it adds has to be recognised."""
    tokenizing = profile.tokenizing
    return tokenizing.vocabulary is not None or (tokenizing.remote and bool(profile.named_tokens))


async def tokenize(service: Service, exchange: Exchange, key: Key | None) -> None:
    body, profile, encoder = await _read(TokenizeBody, service, exchange, key)
    text = body.inputs if body.prompt is None else body.prompt
    if text is None:
        raise invalid("prompt", "prompt: Field required.")
    if len(text) > MAX_CHARACTERS:
        raise invalid("prompt", f"prompt: at most {MAX_CHARACTERS} characters at a time.")
    bare = body.add_special_tokens is False
    if not (_knows_tokens(profile) if bare else profile.tokenizing.possible):
        raise unsupported("prompt", _NO_TOKENIZER)
    guess = _set_aside(text, body.prompt is None, exchange.holding)
    if bare:
        ids = await encoder.encode(text) if text else []
    else:
        ids = await encoder.with_bos(text) if text or profile.tokenizing.bos else []
    exchange.holding.remove(guess)
    _count(ids, exchange)
    if body.prompt is None:
        exchange.holding.add(_TGI_TOKEN_BYTES * len(ids))
        written = await in_thread(_tgi_reply, ids, text, profile)
        exchange.holding.remove(_TGI_TOKEN_BYTES * len(ids))  # `respond` counts its true size
        return await exchange.respond(200, written)
    reply = {"tokens": ids, "count": len(ids), "max_model_len": profile.context}
    return await exchange.respond(200, large_json.dumps(reply))


def _set_aside(text: str, as_tgi: bool, holding: Holding) -> int:
    """So that a key with no memory left hears of it before the work. Gives the bytes."""
    tokens = len(text) // 3 if text.isascii() else len(text.encode())  # a high guess
    size = min(tokens * (_ID_BYTES + _TGI_TOKEN_BYTES * as_tgi), holding.room // 2)
    holding.add(size)
    holding.is_accepted = True
    return size


def _count(ids: list[int], exchange: Exchange) -> None:
    if exchange.tab is not None:
        exchange.tab.settle(len(ids))
    exchange.holding.add(_ID_BYTES * len(ids))


def _tgi_reply(ids: list[int], text: str, profile: Profile) -> bytes:
    """Written as bytes, since an object for each token would take six times the memory."""
    tokens, reply = _tgi_tokens(ids, text, profile), BytesIO()
    reply.write(b"[")
    while some := b",".join(islice(tokens, _TOKENS_AT_A_TIME)):
        checkpoint()
        reply.write(b"," + some if reply.tell() > 1 else some)
    reply.write(b"]")
    return reply.getvalue()


def _tgi_tokens(ids: list[int], text: str, profile: Profile) -> Iterator[bytes]:
    """Each token with its place in the text, in bytes. One that is not in the text takes none."""
    vocabulary = profile.tokenizing.vocabulary
    if vocabulary is None:
        raise unsupported("inputs", _NO_TOKENIZER)
    as_json = cache(lambda piece: large_json.dumps(piece.decode(errors="replace")))
    data, stop = text.encode(), 0
    for id in ids:
        piece, start = vocabulary.bytes_of(id) or b"", stop
        if not data.startswith(piece, start):
            piece = piece.removeprefix(b" ")  # SentencePiece puts one before the first word
            piece = piece if data.startswith(piece, start) else b""
        stop += len(piece)
        yield b'{"id":%d,"text":%s,"start":%d,"stop":%d}' % (id, as_json(piece), start, stop)


async def detokenize(service: Service, exchange: Exchange, key: Key | None) -> None:
    body, profile, encoder = await _read(DetokenizeBody, service, exchange, key)
    if len(body.tokens) > MAX_TOKENS or await in_thread(_spells_too_much, body.tokens, profile):
        message = f"tokens: at most {MAX_TOKENS} at a time, and {mebibytes(_MOST_SPELLED)} of text."
        raise invalid("tokens", message)
    _count(body.tokens, exchange)
    reply = {"prompt": await encoder.decode(body.tokens, "tokens")}
    await exchange.respond(200, large_json.dumps(reply))


def _spells_too_much(ids: list[int], profile: Profile) -> bool:
    vocabulary = profile.tokenizing.vocabulary
    pieces = map(vocabulary.bytes_of, ids) if vocabulary else ()
    return sum(len(piece or b"") for piece in pieces) > _MOST_SPELLED


async def tokenizer_info(service: Service, exchange: Exchange, key: Key | None) -> None:
    profile = _profile(service, exchange, key, None)
    if not (_knows_tokens(profile) and "eos_token" in profile.named_tokens):
        raise GatewayError("not_found", _NO_TOKENIZER)  # lm-eval then loads its own
    await exchange.respond_json(
        dict.fromkeys(("bos_token", "pad_token", "unk_token"))
        | profile.named_tokens
        | {"chat_template": profile.template and profile.template.source}
        | {"model_max_length": profile.context}
    )
