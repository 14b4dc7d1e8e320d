"""The shapes of history that some template cannot take, and the rewrites that avoid each.

An example is a history written as letters: `s`ystem, `d`eveloper, `u`ser, `a`ssistant, `c` for a
turn with one call, and `r` for its result. After a letter, `-` takes the text away, `+` puts text
beside a call, `~` adds a thought, `2` adds a call, `!` cuts the arguments, `=` gives the call the
first one's id, `.` a short one, and `?` none.
"""

from itertools import count
from typing import NamedTuple

from gateway.raw.fitting import rewrites
from gateway.raw.fitting.turns import THOUGHT_FIELDS, Rewrite, Turns, paired, say

_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "r": "tool"}


class Shape(NamedTuple):
    examples: str  # separated by commas
    remedies: tuple[Rewrite, ...]  # the mildest first

    @property
    def has_tools(self) -> bool:
        return "c" in self.examples or "r" in self.examples


def _shape(examples: str, *remedies: Rewrite) -> Shape:
    return Shape(examples, remedies)


# They are learned from the top, and applied from the bottom: a remedy may make the shapes above it.
SHAPES = (
    _shape("u a u", rewrites.thought_in_every_answer),
    _shape("u u, u a u u a u", rewrites.join_users),
    _shape("u a a u", rewrites.join_answers),
    _shape("u a c r a u", rewrites.user_between_answer_and_calls),
    _shape("u c r u", rewrites.answer_results_first),
    _shape("u a, u a u a", rewrites.end_with_user),
    _shape("a u", rewrites.open_with_user),
    _shape("s u, s u a u, s u a", rewrites.system_into_user),
    _shape("s u c r", rewrites.system_into_user),
    _shape("s a u", rewrites.open_with_user),
    _shape("c r a u, s c r a u", rewrites.open_with_user),
    _shape("s, s a", rewrites.some_user),
    _shape("c r", rewrites.some_user),
    _shape("d u, d u a u", rewrites.developer_as_system),
    _shape("s s u, s d u, d s u, d d d u", rewrites.join_leading_systems),
    _shape("u a u s", rewrites.user_after_last_system),
    _shape("u s, s u d, u s a u, s u a s u, s u a d u", rewrites.later_system_as_user),
    _shape(
        "s u c r s, u c r d c r",
        rewrites.later_system_as_user,
        rewrites.later_system_into_result,
    ),
    _shape("u-, u a u- a u", rewrites.fill_empty_turns),
    _shape("u c r-, u c r- a u", rewrites.fill_empty_turns),
    _shape("u a- u, s- u, u a-~ u", rewrites.drop_empty_turns),
    _shape("u c. r", rewrites.long_ids),
    _shape("u c? r, u c r c= r", rewrites.unique_ids),
    _shape("u c2 r r, u c2 r r a u", rewrites.one_call_a_turn),
    _shape("u c+ r, u c r c+ r", rewrites.text_before_calls),
    _shape("u c+~ r", rewrites.thought_into_text),
    _shape("u c+ r a u, u c+~ r a u", rewrites.earlier_text_before_calls),
    _shape("u c u, u c a u, u c2 r u, u c c r", rewrites.answer_every_call),
    _shape("u c, u c2 r", rewrites.answer_last_calls),
    _shape("u r, u a r u, u a r a u, r u, u c r r", rewrites.orphans_in_words),
    _shape("u c! r", rewrites.cut_arguments_in_an_object),
)


def history(example: str) -> Turns:
    turns, numbers = [], count()
    for word in example.split():
        letter, signs = word[0], word[1:]
        turn = say(_ROLES.get(letter, "assistant"), "" if "-" in signs else "x")
        if "~" in signs:
            turn |= dict.fromkeys(THOUGHT_FIELDS, "x")
        if letter == "c":
            function = {"name": "f", "arguments": "{" if "!" in signs else {}}
            ids = [
                "" if "?" in signs else f"call_{0 if '=' in signs else next(numbers):024}"
                for _ in range(1 + ("2" in signs))
            ]
            ids = ["1"] if "." in signs else ids
            calls = [{"id": id, "type": "function", "function": function} for id in ids]
            turn |= {"content": "x" * ("+" in signs), "tool_calls": calls}
        turns.append(turn | {"tool_call_id": "call_" + "9" * 24} if letter == "r" else turn)
    return paired(turns)
