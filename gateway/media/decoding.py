"""Decodes a request's images before a backend sees them, so that a broken one is the caller's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gateway.core.caller import Budget
from gateway.core.messages import Image
from gateway.media.limits import refuse_odd_size, refuse_too_many
from gateway.resources.threads import in_thread

if TYPE_CHECKING:
    from gateway.media.picture import Picture

_REMEMBERED = 4096

# The pixels of images that were whole and needed no change, by digest. An agent sends its
# screenshots again with every turn.
_known: dict[str, tuple[int, int]] = {}


async def decoded(images: Sequence[Image], budget: Budget | None = None) -> list[Image]:
    """The images, each in a form that all engines read alike. One is in memory at a time."""
    refuse_too_many(images)
    ready, pixels = [], 0
    for image in images:
        if size := _known.get(image.digest):
            refuse_odd_size(*size, pixels, image.param)
            ready.append(image)
        else:
            plain, size = await _decode(image, pixels, budget)
            ready.append(plain)
        pixels += size[0] * size[1]
    return ready


async def _decode(
    image: Image, pixels_before: int, budget: Budget | None
) -> tuple[Image, tuple[int, int]]:
    picture = await in_thread(_opened, image)
    size, needed = picture.size, picture.bytes_needed
    refuse_odd_size(*size, pixels_before, image.param)
    if budget:
        budget.add(needed)
    try:
        plain = await in_thread(picture.plain)
    finally:
        if budget:
            budget.remove(needed)
    if plain is image:
        if len(_known) >= _REMEMBERED:
            del _known[next(iter(_known))]
        _known[image.digest] = size
    elif budget:
        budget.add(len(plain.base64))
    return plain, size


def _opened(image: Image) -> "Picture":
    from gateway.media.picture import Picture  # a gateway that gets no image never loads Pillow

    return Picture(image)
