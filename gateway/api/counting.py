"""The routes that count a request's prompt, which is the one that answering it would send."""

from dataclasses import replace

from gateway.api.generation import kept_items, read
from gateway.api.http.exchange import Exchange
from gateway.api.service import Service, profile_of
from gateway.api.wire import Wire
from gateway.config.settings import Key
from gateway.core.caller import Caller
from gateway.core.errors import invalid, unsupported
from gateway.core.request import Json
from gateway.core.usage import UsageMeter
from gateway.raw.prompt import Encoder
from gateway.resources.threads import in_thread

# A prompt past the context is counted too, since that is how a client learns how much to cut.
MAX_CHARACTERS = 2**23


async def count_tokens(
    wire_format: type[Wire], envelope: Json, service: Service, exchange: Exchange, key: Key | None
) -> None:
    """`envelope` has the fields that the reply holds beside the count."""
    wire, report = await read(wire_format, exchange, service.settings), exchange.report
    entry = service.entry(exchange.model_in_path or wire.request.model, key)
    model = service.catalog.resolve(entry, wire.request)
    report.model, report.user = model.name, wire.request.user
    exchange.watch(heartbeats=False)
    if wire.keeps_items:
        recalled = await wire.recall(kept_items(service, exchange, key, model), service.settings)
        exchange.holding.add(2 * recalled)
    encoder = Encoder(replace(profile_of(model), max_input=None))
    caller = Caller(name=key.name if key else "")
    generation = await in_thread(model.generator.prepare, wire.request, caller, UsageMeter(1))
    report.ignored = generation.ignored
    (text,) = generation.prompts
    if len(text) > MAX_CHARACTERS:
        raise invalid(None, f"At most {MAX_CHARACTERS} characters are counted at a time.")
    exchange.holding.add(4 * len(text))
    prompt = await encoder.prompt(text, rendered=True)
    if prompt.tokens is None:
        message = "Counting needs a tokenizer. Start the gateway with --tokenizer REPO_OR_DIR."
        raise unsupported("model", message)
    if exchange.tab is not None:
        exchange.tab.settle(prompt.tokens)
    await exchange.respond_json(envelope | {"input_tokens": prompt.tokens})
