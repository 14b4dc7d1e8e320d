"""Images on raw routes, as each engine's source says that it takes them. tests/real runs two."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from tests.support.backends.base import Refusal
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.model import FILENAME, chatml, tiny_model
from tests.support.pictures import data_url, encoded, image_block, image_part
from tests.support.responses import respond
from tests.support.served import PLAIN, serve_many, user

# The tiny model has no token for an image, so another special token stands in.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<filename>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RED, BLUE = data_url("red"), data_url("blue")
MARKER = "<__media_x7__>"


class SeeingTgi(Tgi):
    """Its router swaps each markdown image for the model's tokens."""

    def parse(self, exchange):
        body = super().parse(exchange)
        if body:
            self.inputs = body["inputs"]
            body["inputs"] = re.sub(r"!\[\]\([^)]*\)", FILENAME * 9, body["inputs"])
        return body


class SeeingLlamaCpp(LlamaCpp):
    def _props(self, body):
        return super()._props(body) | {"modalities": {"vision": True}, "media_marker": MARKER}

    def understand(self, call):
        if isinstance(prompt := call.body["prompt"], dict):
            self.prompt, call.body["prompt"] = prompt, prompt["prompt_string"]
        super().understand(call)


class SeeingSGLang(SGLang):
    def _model_info(self, body):
        return super()._model_info(body) | {"has_image_understanding": True}


class VllmWithoutItsFlag(Vllm):
    def routes(self):
        return super().routes() | {"POST /inference/v1/generate": self._refuse_images}

    def _refuse_images(self, body):
        self.body = body
        raise Refusal(403, {"error": {"message": "content_parts needs --enable-scale-out"}})


@pytest.fixture(scope="module")
def fleet():
    model = tiny_model(TEMPLATE)
    models = {
        "tgi": SeeingTgi(model=model, info={"model_pipeline_tag": "image-text-to-text"}),
        "llamacpp": SeeingLlamaCpp(model=model),
        "sglang": (SeeingSGLang(model=model), {"cache": "all"}),
        "vllm": VllmWithoutItsFlag(model=model),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


def showing(*pieces):
    parts = [image_part(one) if ":" in one else {"type": "text", "text": one} for one in pieces]
    return {"messages": [user(parts)], "max_tokens": 9}


def test_tgi_gets_markdown_that_no_text_can_spell_and_counts_it(fleet, stream):
    served, fields = fleet["tgi"], showing("A", RED, "![](cat.png)")
    answer = served.chat(stream=stream, **fields)
    assert served.backend.inputs == chatml(("user", f"A![]({RED})!\u200b[](cat.png)"))
    assert answer.counts[0] == len(served.backend.call.prompt_ids)


def test_llamacpp_gets_its_own_marker(fleet):
    served = fleet["llamacpp"]
    assert served.chat(**showing(RED, MARKER, BLUE)).text == "Hello world"
    assert served.backend.prompt == {
        "prompt_string": chatml(("user", f"{MARKER}<\u200b{MARKER[1:]}{MARKER}")),
        "multimodal_data": [encoded("red"), encoded("blue")],
    }


def test_sglang_gets_the_templates_placeholders_and_the_cache_tells_images_apart(fleet):
    served = fleet["sglang"]
    answers = [served.chat(**showing(url, FILENAME)) for url in (RED, BLUE, RED)]
    assert [answer.cache for answer in answers] == ["miss", "miss", "hit"]
    assert [call.body["image_data"] for call in served.backend.calls] == [[RED], [BLUE]]
    assert served.backend.calls[0].prompt.count(FILENAME) == 1


def test_vllm_gets_ids_and_parts_and_its_missing_flag_is_named(fleet):
    served = fleet["vllm"]
    answer = served.chat(**showing("A", RED))
    assert answer.failure[0] == 400 and "--enable-scale-out" in answer.error["message"]
    assert served.backend.model.decode(served.backend.body["token_ids"]) == chatml(
        ("user", f"A{FILENAME}")
    )
    assert served.backend.body["content_parts"] == [{"type": "image_url", "url": RED}]


def test_a_tools_image_reaches_the_model_on_messages(fleet):
    served = fleet["sglang"]
    used = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image_block(encoded("blue"))]}
    messages = [user("Look."), {"role": "assistant", "content": [used]}, user([result])]
    body = {"model": "sglang", "messages": messages, "max_tokens": 9}
    assert served.gateway.http.post("/v1/messages", json=body).status_code == 200
    assert served.backend.call.body["image_data"] == [BLUE]


def test_open_responses_case_with_an_image(fleet, stream):
    served = fleet["llamacpp"]
    content = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": RED}]
    response = respond(served, stream, input=[{"type": "message", **user(content)}])
    assert response["status"] == "completed" and response["output"]
    assert served.backend.prompt["multimodal_data"] == [encoded("red")]


@pytest.mark.parametrize("format", ["JPEG", "GIF", "WEBP"])
def test_the_bytes_decide_the_type_and_wrapped_base64_is_read(fleet, format):
    served, data = fleet["sglang"], encoded("green", format=format)
    wrapped = "\n".join(re.findall(".{1,76}", data.rstrip("=")))
    assert served.chat(**showing(f"data:image/png;base64,{wrapped}")).status == 200
    (url,) = served.backend.call.body["image_data"]
    kind, sent = re.fullmatch("data:image/(.*);base64,(.*)", url).groups()
    picture = Image.open(io.BytesIO(base64.b64decode(sent)))
    assert picture.format.lower() == kind
    assert picture.convert("RGB").getpixel((9, 9)) == pytest.approx((0, 128, 0), abs=4)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://127.0.0.1:9/cat.png", "fetches no URL"),
        ("file:///tmp/cat.png", "fetches no URL"),
        ("data:image/png,abc", "should begin like"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/svg+xml;base64,PHN2Zy8+", "not a PNG, JPEG, GIF or WebP"),
        (RED[:-60], "image"),
        (data_url(size=(1, 300)), "200 times"),
        (data_url(size=(17_000, 100)), "16,384"),
    ],
    ids=range(8),
)
def test_a_url_or_a_broken_image_is_a_400_that_no_backend_sees(fleet, url, words):
    served = fleet["sglang"]
    answer = served.chat(**showing("A", url))
    assert answer.failure[0] == 400 and words in answer.error["message"]
    assert answer.error["param"] == "messages[0].content[1].image_url.url"
    assert served.backend.calls == [] and url not in json.dumps(answer.error)


def test_too_many_images_are_refused(fleet):
    assert "the limit is 100" in fleet["sglang"].chat(**showing(*[RED] * 101)).error["message"]
