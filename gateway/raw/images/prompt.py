"""What a backend is sent for a prompt with images, and how many tokens it makes of that."""

import hashlib

from msgspec.structs import replace

from gateway.core.ids import PromptIds
from gateway.core.request import PlacedImage, Prompt
from gateway.media.decoding import decoded
from gateway.raw.failover import count_by_generating
from gateway.raw.images.rendering import Illustrated
from gateway.raw.prepared import Prepared
from gateway.raw.prompt import Encoder
from gateway.resources.threads import in_thread

_REMEMBERED = 1024


async def image_prompt(prepared: Prepared, illustrated: Illustrated) -> Prompt:
    """Its length is left unknown, since only the engine knows an image's tokens."""
    profile = prepared.profile
    assert profile.vision
    encoder, placeholder = Encoder(profile), profile.vision.template.placeholder
    joined = placeholder.join(illustrated.texts)
    text = (await encoder.prompt(joined, rendered=True)).text  # it may be too long by itself
    images = await decoded(illustrated.images, prepared.caller.budget)
    placed, end = [], len(text) - len(joined)  # a BOS may have come or gone
    for before, image in zip(illustrated.texts, images, strict=False):
        start = end + len(before)
        end = start + len(placeholder)
        placed.append(PlacedImage(image, start, end))
    needs_ids = profile.dialect.can.images_need_ids
    ids = PromptIds.of(await encoder.with_bos(joined)) if needs_ids else None
    return Prompt(text, ids, None, tuple(placed))


async def counted(prepared: Prepared, prompt: Prompt) -> Prompt:
    """The prompt with its length. On most engines that takes a call for one token."""
    profile = prepared.profile
    assert profile.vision
    counts, key = profile.vision.counts, await in_thread(_hash, prepared.caller.name, prompt)
    if not (tokens := counts.get(key)):
        if profile.dialect.can.counts_images:
            tokens = await profile.backends.ask(lambda dialect, fetch: dialect.count(fetch, prompt))
        tokens = tokens or await count_by_generating(prepared, prompt)
        if len(counts) >= _REMEMBERED:
            del counts[next(iter(counts))]
        counts[key] = tokens
    return replace(prompt, tokens=tokens)


def _hash(key_name: str, prompt: Prompt) -> bytes:
    """With the key's name, or the time taken would tell one key what another has sent."""
    places = [(one.start, one.image.digest) for one in prompt.images]
    return hashlib.sha256(f"{key_name!r}{places}{prompt.text}".encode()).digest()
