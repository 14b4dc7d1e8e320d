"""The caller's stop sequences. The gateway matches them all; a backend gets some to save work."""

from collections.abc import Sequence

from msgspec import Struct

from gateway.raw.output.markers import Markers
from gateway.raw.output.scanner import Ender, Spellings
from gateway.upstream.dialects.base import Capabilities


class Stops:
    """What the cleaner looks for, given the caller's stops and the model's markers.

    Stops are matched last, on the answer's text. One that holds a marker, such as "<|turn|>user",
    would never be found there, so it is matched among the end markers instead.
    """

    def __init__(self, sequences: Sequence[str], markers: Markers) -> None:
        self.sequences = sequences
        self.matcher = Ender(Spellings(sequences)) if sequences else None
        self.ends, self.stripped = markers.end_spellings, markers.stripped_spellings
        self.kept_as_text = markers.parsed  # special tokens that go on to be matched or parsed
        self.initials = self.stripped.initials
        if sequences:
            self._add(sequences, markers)

    def _add(self, sequences: Sequence[str], markers: Markers) -> None:
        if early := [one for one in sequences if one in markers.stripped or markers.inside(one)]:
            inside = {marker for stop in early for marker in markers.inside(stop)}
            self.ends = Spellings([*markers.ends, *early])
            self.stripped = Spellings(markers.stripped | (inside - markers.parsed))
            self.kept_as_text |= inside
        self.initials = self.stripped.initials.union(*[stop[0] for stop in sequences])


class BackendStops(Struct, frozen=True):
    texts: tuple[str, ...] = ()
    ids: tuple[int, ...] = ()
    complete: bool = True  # else the answer is streamed, so that the gateway can end it early


_NO_STOPS = BackendStops()


def for_backend(
    stops: Sequence[str], ends: Sequence[str], markers: Markers, can: Capabilities, parsed: bool
) -> BackendStops:
    """Those of the caller's stops and the model's end markers that a backend matches rightly.

    `parsed` says that the answer may have thoughts or calls. A backend would also stop inside
    those, where the caller's stops do not apply.
    """
    if not (stops or ends):
        return _NO_STOPS

    def can_take(stop: str) -> bool:
        if can.stop_ids and markers.inside(stop):  # its text has no special tokens to match
            return False
        if parsed and stop not in ends:
            return False
        return len(stop) <= can.stop_length and not markers.within_a_marker(stop)

    ids = markers.special_ids if can.stop_ids else {}
    endings = dict.fromkeys((*stops, *ends))
    wanted = [stop for stop in endings if stop not in ids]
    texts = tuple(filter(can_take, wanted))[: can.stops]
    given_ids = tuple(ids[stop] for stop in endings if stop in ids)
    return BackendStops(texts, given_ids, complete=len(texts) == len(wanted))


def passed_over(given: Sequence[str], written: bytes | bytearray) -> bool:
    """Whether a backend stopped at text that the cleaner read and did not take for a stop.

    That happens inside a thought that nothing foretold. The answer is then continued.
    """
    return any(stop.encode() in written for stop in given)
