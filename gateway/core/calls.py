"""The backend calls that one request made: for its log line, and for the cache to rely on."""

from collections.abc import Callable

from msgspec import Struct, field

MOST_NOTES = 16
_MOST_UNDOS = 10_000


class CallNote(Struct, gc=False):
    """Times are `monotonic`."""

    replica: str
    choice: int
    started: float
    ended: float | None = None
    outcome: str = "cancelled"  # until it has another: "ok", "died" or an error's code
    most_unseen: int = 0  # tokens that it may write before it tells of any; 0 for a stream


class Period:
    """The time between two checks of a replica. Only the second shows which model it served."""

    def __init__(self) -> None:
        self.overturned = False
        self._undos: list[Callable[[], None]] | None = []

    def confirm(self) -> None:
        self._undos = None

    def overturn(self) -> None:
        self.overturned = True
        undos, self._undos = self._undos, None
        for undo in undos or ():
            undo()

    def if_overturned(self, undo: Callable[[], None]) -> bool:
        """False if it is too late for that, or too many wait already."""
        if self._undos is None:
            return not self.overturned
        if len(self._undos) >= _MOST_UNDOS:
            return False
        self._undos.append(undo)
        return True


OVERTURNED = Period()
OVERTURNED.overturn()


class Calls(Struct):
    notes: list[CallNote] = field(default_factory=list)
    omitted: int = 0
    periods: tuple[Period, ...] = ()  # in which its answers were written
    ignored: tuple[str, ...] = ()  # the request's fields that a backend turned out to refuse
    adjusted: tuple[str, ...] = ()  # and those that it took only with another value: `name=value`

    def add(self, note: CallNote) -> None:
        """Among many calls, those that failed or took longest say most."""
        if len(self.notes) >= MOST_NOTES:
            self.omitted += 1
            ended = [one for one in self.notes if one.ended is not None]
            if not ended:
                return
            self.notes.remove(min(ended, key=_interest))
        self.notes.append(note)

    def reject(self, choice: int) -> None:
        """The choice's latest answer broke its format."""
        for note in reversed(self.notes):
            if note.choice == choice:
                note.outcome = "format_violation" if note.outcome == "ok" else note.outcome
                return

    def vouch(self, undo: Callable[[], None]) -> bool:
        """Whether the answer may be stored. `undo` is called if it proves to be another model's."""
        return all(period.if_overturned(undo) for period in self.periods)


def _interest(note: CallNote) -> tuple[bool, float]:
    return note.outcome != "ok", (note.ended or note.started) - note.started
