"""What a request's images may be. docs/images.md states these figures."""

from collections.abc import Sequence

from gateway.core.errors import invalid
from gateway.core.messages import Image

MOST_IMAGES = 100
MOST_BYTES = 10 * 2**20
MOST_PIXELS = 2**25  # an 8K screen fits
MOST_PIXELS_IN_ALL = 2**28
LONGEST_SIDE = 16_384
MOST_ASPECT = 200  # Qwen's processors fail on a thinner image, and engines call that their fault


def refuse_too_many(images: Sequence[Image]) -> None:
    if len(images) > MOST_IMAGES:
        param = images[MOST_IMAGES].param
        message = f"{param}: the request has {len(images)} images, and the limit is {MOST_IMAGES}."
        raise invalid(param, message)


def refuse_odd_size(width: int, height: int, pixels_before: int, param: str) -> None:
    """`pixels_before` are those of the request's earlier images."""
    short, long = sorted((width, height))
    if width * height > MOST_PIXELS or long > LONGEST_SIDE:
        limit = f"the limit is {MOST_PIXELS:,} in all and {LONGEST_SIDE:,} a side. Scale it down"
    elif long > MOST_ASPECT * short or not short:
        limit = f"one side may be at most {MOST_ASPECT} times the other. Crop or pad it"
    elif pixels_before + width * height > MOST_PIXELS_IN_ALL:
        limit = f"a request's images may have {MOST_PIXELS_IN_ALL:,} together. Send fewer"
    else:
        return
    raise invalid(param, f"{param}: the image has {width}x{height} pixels, and {limit}.")
