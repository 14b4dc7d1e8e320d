"""Decodes a request's images before a backend sees them, so that a broken one is the caller's."""

from collections.abc import Sequence
from functools import partial

from gateway.core.caller import Budget
from gateway.core.messages import Image
from gateway.media.limits import refuse_odd_size, refuse_too_many
from gateway.resources.threads import in_thread_to_the_end, judge_in_thread

Size = tuple[int, int]

_REMEMBERED = 4096
_BYTES_PER_PIXEL, _WEBP_BYTES_PER_PIXEL = 9, 16  # with a second copy, and with libwebp's own

# The images that were whole and needed no change, by digest. An agent sends its screenshots again
# with every turn.
_known: dict[str, Size] = {}


async def decoded(images: Sequence[Image], budget: Budget | None = None) -> list[Image]:
    """The images, each in a form that all engines read alike. One is in memory at a time."""
    refuse_too_many(images)
    sizes = await judge_in_thread(_sizes, images)
    new = {at for at, image in enumerate(images) if image.digest not in _known}
    # Taken once for all, so that the last image is not refused after the work on the others.
    needed = max((_bytes_to_decode(images[at], sizes[at]) for at in new), default=0)
    if budget:
        budget.add(needed)
    try:
        return [
            await _decode(image, sizes[at], budget) if at in new else image
            for at, image in enumerate(images)
        ]
    finally:
        if budget:
            budget.remove(needed)


def _sizes(images: Sequence[Image]) -> list[Size]:
    """All are checked before any is decoded, so that a refusal is quick."""
    from gateway.media.picture import size_of  # a gateway that gets no image never loads Pillow

    sizes, pixels = [], 0
    for image in images:
        width, height = _known.get(image.digest) or size_of(image)
        refuse_odd_size(width, height, pixels, image.param)
        sizes.append((width, height))
        pixels += width * height
    return sizes


def _bytes_to_decode(image: Image, size: Size) -> int:
    each = _WEBP_BYTES_PER_PIXEL if image.media_type == "image/webp" else _BYTES_PER_PIXEL
    return 2 * len(image.base64) + each * size[0] * size[1]


async def _decode(image: Image, size: Size, budget: Budget | None) -> Image:
    from gateway.media.picture import plain

    if image.digest in _known:  # it is in the request twice
        return image
    ready = await in_thread_to_the_end(partial(plain, image))
    if ready is image:
        if len(_known) >= _REMEMBERED:
            del _known[next(iter(_known))]
        _known[image.digest] = size
    elif budget:
        budget.add(len(ready.base64))
    return ready
