"""`item_reference`: output items are kept, so that a later request can name them by id."""

import orjson

from gateway.api.fields import string_at
from gateway.api.openai.responses.items import is_reference
from gateway.cache.items import KeptItems
from gateway.core.errors import GatewayError, invalid
from gateway.core.request import Json

MAX_REFERENCES = 4096


def named_items(items: list[Json]) -> dict[int, str]:
    """The id at each place that holds a reference."""
    places = [place for place, item in enumerate(items) if is_reference(item)]
    if len(places) > MAX_REFERENCES:
        message = f"input: at most {MAX_REFERENCES} references are allowed. Send store: false."
        raise invalid("input", message)
    return {place: string_at(items[place], "id", f"input[{place}]") for place in places}


async def fetch(named: dict[int, str], kept: KeptItems, most_bytes: int) -> dict[int, bytes]:
    found, size = {}, 0
    stored = await kept.read([*named.values()], most_bytes)
    for (place, id), item in zip(named.items(), stored, strict=False):
        if item is None:
            raise _miss(f"input[{place}]", id)
        found[place] = item
        size += len(item)
    if size > most_bytes:
        message = f"The items that the request names are over the limit of {most_bytes} bytes."
        raise GatewayError("request_too_large", message)
    return found


def stored_form(item: Json) -> bytes:
    """Without logprobs, which no prompt needs."""
    if "content" in item:
        item = item | {
            "content": [{n: one[n] for n in ("type", "text")} for one in item["content"]]
        }
    return orjson.dumps(item)


def resolved(items: list[Json], found: dict[int, bytes]) -> list[Json]:
    return [
        orjson.loads(found[place]) if place in found else one for place, one in enumerate(items)
    ]


def _miss(param: str, id: str) -> GatewayError:
    return invalid(
        f"{param}.id",
        f"{param}: the item {id[:64]!r} was not kept for this key, or has expired. Send "
        "store: false, so that your client sends whole items. A gateway with several processes "
        "needs Redis to find them.",
    )
