"""The bound on how many requests a model, or a key, runs at once."""

import asyncio
from collections.abc import Callable

from gateway.access.fair import FairQueue, Place, Share
from gateway.config.settings import ModelOptions
from gateway.core.errors import BackendFault, GatewayError


class RequestQueue(FairQueue):
    """Runs up to `max_in_flight` requests. More wait, within limits, or get a 429."""

    async def wait_briefly(
        self, share: Share, options: ModelOptions, refusal: Callable[[], GatewayError]
    ) -> Place:
        # One key that fills the queue must not keep the others out of it.
        if self.waiting >= options.max_queue and not self.displace_for(share, refusal()):
            raise refusal()
        try:
            async with asyncio.timeout(options.queue_timeout):
                return await self.wait(share)
        except TimeoutError:
            raise refusal() from None


def model_is_full() -> BackendFault:
    """A fault of the model and not of the caller, so a fallback may answer instead."""
    message = "The model has too many requests in flight. Try again shortly."
    return BackendFault("overloaded", message, retry_after=1)


def key_is_full(most: int) -> GatewayError:
    message = f"This key may run {most} requests at once. Try again when one has ended."
    return GatewayError("rate_limit_exceeded", message, retry_after=1)
