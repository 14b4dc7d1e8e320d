"""Pictures of one colour, in the forms in which clients send them."""

import base64
import io

from PIL import Image


def encoded(colour="red", size=(64, 64), format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def data_url(*given, **named):
    return f"data:image/png;base64,{encoded(*given, **named)}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def image_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
