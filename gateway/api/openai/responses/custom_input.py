"""A custom tool's input, which the model writes as the one string in `{"input": "…"}`."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# It ends before the closing quote, and before an escape or a surrogate pair that is not yet whole.
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\]++
          | \\["\\/bfnrt]
          | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
          | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2} )*+""",
    re.VERBOSE,
)


class InputReader:
    """Gives the string's text as the arguments arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._is_inside:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._unread, self._is_inside = self._unread[opening.end() :], True
        ready = _WHOLE_CHARACTERS.match(self._unread)
        assert ready
        self._unread = self._unread[ready.end() :]
        return str(json.loads(f'"{ready[0]}"', strict=False))

    def rest(self) -> str:
        """The whole input, if its key was spelled with escapes, so that `feed` never found it."""
        try:
            return "" if self._is_inside else str(json.loads(self._unread)["input"])
        except (ValueError, KeyError, TypeError):
            return ""
