"""The one count of a request's tokens. The reply, the log, metrics and limits all read it."""

from msgspec import Struct

from gateway.core.events import Finish


class Usage(Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int | None = None  # None when the engine does not say

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class UsageMeter:
    """A choice that finishes counts as its answer. Until then, all that was generated counts.

    So an abandoned stream counts as far as it came, and a refused answer with every attempt.
    """

    __slots__ = ("_choices", "_choices_per_prompt")

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._choices: dict[int, Usage] = {}

    def running(self, index: int) -> Usage:
        """The count of a choice that is being generated, for its generator to add to."""
        return self._choices.setdefault(index, Usage())

    def settle(self, index: int, finish: Finish) -> None:
        self._choices[index] = Usage(
            finish.prompt_tokens,
            finish.completion_tokens,
            finish.reasoning_tokens,
            finish.cached_tokens,
        )

    def total(self) -> Usage:
        total = Usage()
        for index, choice in self._choices.items():
            total.completion_tokens += choice.completion_tokens
            total.reasoning_tokens += choice.reasoning_tokens
            if index % self._choices_per_prompt:
                continue  # a prompt counts once, however many choices it has
            total.prompt_tokens += choice.prompt_tokens
            if choice.cached_tokens is not None:
                total.cached_tokens = (total.cached_tokens or 0) + choice.cached_tokens
        return total
