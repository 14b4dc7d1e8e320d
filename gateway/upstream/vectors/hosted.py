"""Any server under `dialect: openai`. Only a refusal shows that it does not serve a route."""

import re
from typing import ClassVar

from gateway.core.errors import GatewayError, unsupported
from gateway.upstream.vectors.llamacpp import overflow
from gateway.upstream.vectors.openai import OpenAiVectors

_NOT_SERVED = re.compile("not allowed to generate embeddings|does not support (embed|rerank)", re.I)


class HostedVectors(OpenAiVectors):
    batch_size = 128
    shortens: ClassVar[bool] = True
    spreads_nan: ClassVar[bool] = True  # it may be llama.cpp

    def error(self, status: int, message: str) -> GatewayError:
        if status in (404, 405, 501) or _NOT_SERVED.search(message):
            return unsupported("model", "This model's backend does not serve this route for it.")
        return overflow(message, self.facts.context) or super().error(status, message)
