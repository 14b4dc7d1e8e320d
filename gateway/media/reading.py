"""From a `data:` URL or base64 to an `Image`. This is quick: no pixel is decoded yet."""

import binascii
import hashlib
import re

from pybase64 import b64decode, b64encode

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.core.messages import Image
from gateway.media.limits import MOST_BYTES
from gateway.resources.memory import mebibytes

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_WHITESPACE = b" \t\r\n"  # `base64` and MIME encoders break their lines


def not_fetched(param: str) -> GatewayError:
    return unsupported(
        param,
        f"{param}: the gateway fetches no URL, path or file id. Send the image itself, as base64 "
        "or in a data: URL.",
    )


def misplaced(param: str) -> GatewayError:
    return unsupported(param, f"{param}: an image belongs in a user's message or a tool's result.")


def from_url(url: object, param: str) -> Image:
    if not isinstance(url, str):
        raise invalid(param, f"{param}: should be a data: URL.")
    if header := _DATA_URL.match(url):
        return from_base64(url[header.end() :], param)
    if url[:5].lower() == "data:":
        raise invalid(param, f"{param}: the URL should begin like data:image/png;base64,")
    raise not_fetched(param)


def from_base64(text: str, param: str) -> Image:
    checkpoint()
    try:
        bare = text.encode("ascii").translate(None, _WHITESPACE)
        data = b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
    except (UnicodeError, binascii.Error):
        raise invalid(param, f"{param}: the image is not valid base64.") from None
    if len(data) > MOST_BYTES:
        sizes = f"{len(data):,} bytes, and the limit is {mebibytes(MOST_BYTES)}"
        raise invalid(param, f"{param}: the image has {sizes}. Scale it down.")
    return from_bytes(data, param)


def from_bytes(data: bytes, param: str) -> Image:
    """Clients often give a wrong type, and TGI would believe it, so only the bytes decide."""
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            digest = hashlib.sha256(data).hexdigest()
            return Image(media_type, b64encode(data).decode(), digest, param)
    raise invalid(param, f"{param}: the data is not a PNG, JPEG, GIF or WebP image.")
