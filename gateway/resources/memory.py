"""One budget for the bytes that a process holds on behalf of requests."""

from collections.abc import Callable

from gateway.core.errors import GatewayError

# An account holds at most this many times what is left free. So one alone can take two thirds of
# the budget, and however many fill it, the large ones are refused before the small ones.
_HELD_PER_FREE = 2
_FREE_PER_HELD_IN_PLENTY = 4
_BLOCK = 48 * 1024
_NEARLY = 0.95
_FOR_GROWTH = 16  # one part in so many of the budget
_PUBLISHED_TO = 256 * 1024  # bytes


class Account:
    """What one key holds. Without keys, each request has an account of its own."""

    __slots__ = ("expected", "held")

    def __init__(self) -> None:
        self.held = 0
        self.expected = 0  # of uploads that are still arriving. No other key gives way to these


class Memory:
    def __init__(self, publish: Callable[[int], None] = lambda held: None) -> None:
        self.held = self._published = 0
        self._publish = publish
        self._accounts: dict[str, Account] = {}

    def change(self, size: int) -> None:
        held = self.held = self.held + size
        if not (held and self._published) or abs(held - self._published) > _PUBLISHED_TO:
            self._published = held
            self._publish(held)

    def account(self, key_name: str) -> Account:
        if key_name not in self._accounts:
            self._accounts[key_name] = Account()
        return self._accounts[key_name]


class Holding:
    """One request's bytes. They are given back when the last of its users has called `release`.

    It takes from the budget in blocks, so that an ordinary request goes there only once.
    """

    __slots__ = (
        "_account",
        "_budget",
        "_expected",
        "_memory",
        "_taken",
        "_users",
        "held",
        "is_accepted",
    )

    def __init__(self, memory: Memory, budget: int) -> None:
        self._memory, self._account, self._budget = memory, Account(), budget
        self._users = 1
        self.held = self._taken = self._expected = 0
        self.is_accepted = False  # it has been judged, and only its answer is still to come

    def belongs_to(self, key_name: str) -> None:
        """Before it holds anything."""
        self._account = self._memory.account(key_name)

    @property
    def room(self) -> int:
        """How much more it could hold if it were alone."""
        return self._budget * _HELD_PER_FREE // (_HELD_PER_FREE + 1) - self.held

    def expect(self, size: int) -> None:
        """Accepts or refuses an upload before it comes."""
        # It will be there as bytes, and again once it has been read. So will its key's others.
        self._check(2 * size, self._spoken_for() + self._account.expected)
        self._change_expected(size)

    def add(self, size: int) -> None:
        if self.held + size > self._taken:
            more = max(_BLOCK, self.held + size - self._taken)
            if self._expected:
                self._check(more, 0)
                self._change_expected(-min(more, self._expected))
            else:
                self._check(more, self._spoken_for())
            self._take(more)
        self.held += size

    def add_if_plenty(self, size: int) -> bool:
        """For bytes that would only make it faster, and so must not cost another its turn."""
        free = self._budget - self._memory.held - size
        account = self._account
        if _FREE_PER_HELD_IN_PLENTY * (account.held + account.expected + size) > free:
            return False
        self._take(size)
        self.held += size
        return True

    def reserve(self, size: int) -> None:
        """For bytes that are about to be added, so that they are refused before they are made."""
        self.add(size)
        self.put_aside(size)

    def put_aside(self, size: int) -> None:
        """As `remove`, but they stay reserved for what it adds next."""
        self.held -= size

    def remove(self, size: int) -> None:
        self.held -= size
        if self._taken - self.held > _BLOCK:
            self._take(self.held - self._taken)

    def share(self) -> None:
        """For work that may outlive the request."""
        self._users += 1

    def release(self) -> None:
        if self._expected:
            self._change_expected(-self._expected)
        if self._users == 1 and self._taken:
            self._take(-self._taken)
        self._users -= 1

    def _spoken_for(self) -> int:
        """What it must leave to its key's other requests, so that they are not refused midway."""
        account = self._account
        if self.is_accepted:
            return account.expected
        return account.expected + min(self._budget // _FOR_GROWTH, account.held - self._taken)

    def _check(self, size: int, spoken_for: int) -> None:
        wanted = size + spoken_for
        free = self._budget - self._memory.held - wanted
        if self._account.held + wanted > _HELD_PER_FREE * free:
            # One that is nearly too large alone would fail again beside any other request.
            most = self.held + self.room
            raise _too_large(most) if self.held + size > _NEARLY * most else _full()

    def _change_expected(self, size: int) -> None:
        self._expected += size
        self._account.expected += size

    def _take(self, size: int) -> None:
        if self._users:
            self._taken += size
            self._account.held += size
            self._memory.change(size)


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f}".removesuffix(".0") + " MiB"


def _full() -> GatewayError:
    message = "The gateway has no memory left for this caller. Send fewer large requests at once."
    return GatewayError("overloaded", message, retry_after=1)


def _too_large(most: int) -> GatewayError:
    return GatewayError(
        "request_too_large",
        f"This request and its reply need more than the {mebibytes(most)} of memory that one may "
        "use. Send less at once, ask for fewer choices or logprobs, or raise max_memory_bytes.",
    )
