"""vLLM takes images only on its token route. This puts that route in the terms of the other."""

from typing import Any

from gateway.core.errors import GatewayError, backend_error, unsupported
from gateway.core.request import BackendCall, Json

PATH = "/inference/v1/generate"
FIRST_VERSION = (0, 35)  # one that lacks `content_parts` would answer without the images

# The fields of a completion that stay at the top, and those that this route lacks.
_OUTER = ("model", "stream", "stream_options", "cache_salt", "return_token_ids")
_LACKING = ("prompt", "add_special_tokens", "return_tokens_as_token_ids")


def body_for(call: BackendCall, completion: Json) -> Json:
    parts = [{"type": "image_url", "url": placed.image.url} for placed in call.prompt.images]
    sampling = {name: one for name, one in completion.items() if name not in _OUTER + _LACKING}
    return {name: completion[name] for name in _OUTER if name in completion} | {
        "token_ids": completion["prompt"],
        "content_parts": parts,
        "output_mode": "text",
        "sampling_params": sampling | {"max_tokens": call.max_tokens},  # null is all the room
    }


def as_completion(record: Json, call: BackendCall) -> Json:
    """A whole reply, or one record of a stream."""
    if not record.get("choices"):
        return record
    prompt_ids, choice = record.get("prompt_token_ids"), record["choices"][0]
    seen = (record.get("mm_placeholders") or {}).get("image", ())
    if prompt_ids and len(seen) != len(call.prompt.images):
        raise backend_error("did not show the model every image")
    entries = (choice.get("logprobs") or {}).get("content") or ()
    lists = {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [_by_token(entry["top_logprobs"]) for entry in entries],
    }
    return record | {"choices": [choice | {"logprobs": lists, "prompt_token_ids": prompt_ids}]}


def _by_token(alternatives: Any) -> Json:
    return {one["token"]: one["logprob"] for one in alternatives}


def refusal_of_images(message: str) -> GatewayError | None:
    if "--enable-scale-out" in message:  # a 403, which otherwise means a wrong token
        return unsupported(
            "messages",
            "This vllm backend takes no images as it was started. Leave the image out, or start "
            "vLLM with --enable-scale-out.",
        )
    if "is not a multimodal model" in message:
        return unsupported("messages", "This model takes only text. Leave the image out.")
    return None
