"""Every engine is sent a picture as it looks, and none is sent a damaged file."""

import base64
import io
import random

import pytest
from PIL import Image

from gateway.core.errors import GatewayError
from gateway.media.decoding import decoded
from gateway.media.picture import plain
from gateway.media.reading import from_bytes


def file_of(picture, format, **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def as_sent(data):
    return Image.open(io.BytesIO(base64.b64decode(plain(from_bytes(data, "image")).base64)))


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_an_ordinary_file_is_sent_as_it_came(format):
    image = from_bytes(file_of(Image.new("RGB", (8, 8), "red"), format), "image")
    assert plain(image) is image


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert as_sent(file_of(Image.new("RGB", (40, 10)), "JPEG", exif=exif)).size == (10, 40)


def test_transparency_is_white():
    hidden_black = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    assert as_sent(file_of(hidden_black, "PNG")).getpixel((0, 0)) == (255, 255, 255)


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = Image.new("I;16", (8, 8), 0x8000)
    assert as_sent(file_of(grey, "PNG")).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_damaged_file_is_a_400_or_still_a_picture(format):
    chance = random.Random(0)
    whole = file_of(Image.frombytes("RGB", (16, 16), chance.randbytes(768)), format)
    refused = 0
    for _ in range(100):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(16, len(whole))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            as_sent(bytes(data)).load()
        except GatewayError as error:
            refused += error.status == 400
    assert refused > 30


async def test_too_little_memory_for_any_image_is_found_before_the_first_is_decoded(monkeypatch):
    class Small:
        def add(self, size):
            if size > 100_000:
                raise GatewayError("overloaded", "No memory.")

    small, large = (file_of(Image.new("RGB", (side, side), "teal"), "PNG") for side in (30, 300))
    images = [from_bytes(data, "image") for data in (small, large)]
    monkeypatch.setattr("gateway.media.picture.plain", lambda image: pytest.fail("decoded"))
    with pytest.raises(GatewayError, match="No memory"):
        await decoded(images, Small())
