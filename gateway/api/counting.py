"""The routes that count a request's prompt, which is the one that answering it would send."""

from dataclasses import replace

from gateway.api.generation import kept_items, read
from gateway.api.http.exchange import Exchange
from gateway.api.service import Service, profile_of
from gateway.api.wire import Wire
from gateway.config.settings import Key
from gateway.core.caller import Caller
from gateway.core.errors import GatewayError, Overflow, invalid, unsupported
from gateway.core.garbage import drop_frames
from gateway.core.request import Chat, Json, Request
from gateway.pipeline.job import ServedModel
from gateway.raw.images.prompt import counted, image_prompt
from gateway.raw.images.rendering import Illustrated
from gateway.raw.prepared import Prepared, prepare
from gateway.raw.prompt import Encoder
from gateway.resources.threads import in_thread

# A prompt past the context is counted too, since that is how a client learns how much to cut.
MAX_CHARACTERS = 2**23
_CHARACTER_BYTES = 4  # of a prompt that is being counted


async def count_tokens(
    wire_format: type[Wire], envelope: Json, service: Service, exchange: Exchange, key: Key | None
) -> None:
    """`envelope` has the fields that the reply holds beside the count."""
    wire = await read(wire_format, exchange, service.settings, growth=_CHARACTER_BYTES - 1)
    report = exchange.report
    entry = service.entry(exchange.model_in_path or wire.request.model, key)
    model = service.catalog.resolve(entry, wire.request)
    report.model, report.user = model.name, wire.request.user
    exchange.watch(heartbeats=False)
    if wire.keeps_items:
        recalled = await wire.recall(kept_items(service, exchange, key, model), service.settings)
        exchange.holding.add(2 * recalled)
    _, tokens = await measure_prompt(wire.request, model, exchange, key)
    if tokens is None:
        message = "Counting needs a tokenizer. Start the gateway with --tokenizer REPO_OR_DIR."
        raise unsupported("model", message)
    if exchange.tab is not None:
        exchange.tab.settle(tokens)
    await exchange.respond_json(envelope | {"input_tokens": tokens})


async def measure_prompt(
    request: Request, model: ServedModel, exchange: Exchange, key: Key | None
) -> tuple[int, int | None]:
    """The prompt's characters, and its tokens if anything can count them."""
    if exchange.body_bytes > MAX_CHARACTERS and _characters(request) > MAX_CHARACTERS:
        raise _too_long()
    profile, report = replace(profile_of(model), max_input=None), exchange.report
    # With no `large_body`, any length is prepared.
    caller = Caller(name=key.name if key else "", calls=report.calls, budget=exchange.holding)
    # Set aside before the work, so that a key with no memory left hears of it at once.
    exchange.holding.reserve(_CHARACTER_BYTES * min(exchange.body_bytes, MAX_CHARACTERS))
    exchange.holding.is_accepted = True
    prepared = await in_thread(prepare, request, caller, profile)
    report.ignored = prepared.ignored
    (text,) = prepared.prompts
    if len(text) > MAX_CHARACTERS:
        raise _too_long()
    exchange.holding.add(_CHARACTER_BYTES * len(text))
    if prepared.illustrated:
        return len(text), await _with_images(prepared, prepared.illustrated, exchange)
    return len(text), (await Encoder(profile).prompt(text, rendered=True)).tokens


async def _with_images(prepared: Prepared, illustrated: Illustrated, exchange: Exchange) -> int:
    prompt = await image_prompt(prepared, illustrated)
    exchange.holding.add(3 * prompt.characters)  # the images, and the call that carries them
    try:
        return (await counted(prepared, prompt)).tokens or 0
    except Overflow as error:  # the engine has refused to read it, but may have said how long it is
        if not str(error.tokens).isdigit():
            raise
        drop_frames(error)
        return int(error.tokens)


def _characters(request: Request) -> int:
    chat = request.input
    return sum(len(message.text) for message in chat.messages) if isinstance(chat, Chat) else 0


def _too_long() -> GatewayError:
    return invalid(None, f"At most {MAX_CHARACTERS} characters are counted at a time.")
