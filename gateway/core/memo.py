"""Results that a conversation's next turn will need again. Losing one costs only CPU."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from sys import getsizeof
from typing import Any, Generic, TypeVar

from gateway.core.ids import PromptIds

# Values for which `getsizeof` is the whole size. A tuple's items must live elsewhere too.
T = TypeVar("T", bound=str | bytes | int | PromptIds | tuple[object, ...])

_ENTRY_BYTES = 320  # its key, its record and its place in the table
_LARGEST_SHARE = 8  # an entry may take one part in so many


class Topic(Generic[T]):
    """Stands for one function of a text, such as one tokenizer's ids. It keeps nothing alive."""


class Memos:
    """Those of all keys, in `limit` bytes. What has been unused longest goes first."""

    def __init__(self, limit: int) -> None:
        self.held = 0
        self._limit = limit
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, key_name: str, salt: str | None = None) -> "Memo":
        return Memo(self, (key_name, salt))

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            if size * _LARGEST_SHARE > self._limit or key in self._entries:
                return
            self._entries[key] = value, size
            self.held += size
            while self.held > self._limit:
                self.held -= self._entries.popitem(last=False)[1][1]


class Memo:
    """What one key has left under one `cache_salt`. Not even its speed shows another's texts."""

    __slots__ = ("_memos", "_scope")

    def __init__(self, memos: Memos, scope: tuple[str, str | None]) -> None:
        self._memos = memos
        self._scope = scope

    def get(self, topic: Topic[T], text: str | bytes) -> T | None:
        value: T | None = self._memos.get((self._scope, topic, text))
        return value

    def put(self, topic: Topic[T], text: str | bytes, value: T) -> None:
        size = _ENTRY_BYTES + getsizeof(self._scope[1]) + getsizeof(text) + getsizeof(value)
        self._memos.put((self._scope, topic, text), value, size)

    def recall(self, topic: Topic[T], text: str | bytes, make: Callable[[], T]) -> T:
        """What `make` gives must depend on nothing but the topic and the text."""
        if (value := self.get(topic, text)) is None:
            self.put(topic, text, value := make())
        return value


NO_MEMO = Memos(0).of("")
