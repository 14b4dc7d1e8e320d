"""The one rule about memory: a request leaves no reference cycle behind.

Python frees a cycle only at a collection. Collections count objects and not bytes, so a few
cycles could keep many large bodies alive. The cycle that is easy to make by accident is an error:
it holds its frames, and they hold the error. So an error that has been dealt with drops its
frames, and one that is kept is a `detached` copy. With no cycles to find, collections can be rare.
"""

import gc
from typing import TypeVar

from gateway.core.errors import GatewayError

E = TypeVar("E", bound=GatewayError)


def drop_frames(error: BaseException | None) -> None:
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


def detached(error: E) -> E:
    """A copy that has never been raised. The original lets go of its frames."""
    drop_frames(error)
    twin = type(error).__new__(type(error), *error.args)
    twin.__dict__.update(error.__dict__)
    return twin


def collect_rarely() -> None:
    """For a process of the gateway's own, once all that lives for good has been loaded."""
    gc.freeze()
    # A collection stalls every stream, so the young are taken in small lots and the old seldom.
    gc.set_threshold(4000, 1, 500)
