"""vLLM. It cuts an input only when it is asked to."""

from gateway.core.vectors import Task
from gateway.upstream.vectors.base import EMBEDS, GENERATES, RERANKS, SAMPLE, SAMPLE_PAIR, Prober
from gateway.upstream.vectors.openai import OpenAiVectors


class VllmVectors(OpenAiVectors):
    batch_size = 64

    async def tasks(self, prober: Prober) -> frozenset[Task]:
        """A server either generates or pools. With an embedding model it reranks by cosine."""
        tasks: frozenset[Task] = frozenset()
        if await prober.attempt(SAMPLE):
            tasks |= EMBEDS
        if await prober.attempt(SAMPLE_PAIR):
            tasks |= RERANKS
        return tasks or GENERATES
