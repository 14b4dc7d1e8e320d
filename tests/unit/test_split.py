"""Which side of a split a conversation is on."""

from collections import Counter
from types import SimpleNamespace

import pytest

from gateway.catalog import Catalog
from gateway.config.sources import settings_from
from gateway.core.errors import SetupError
from gateway.core.messages import Message, Text
from gateway.core.request import Chat, Request


def chat(user=None, **turns):
    messages = [Message(role.rstrip("_"), [Text(text)]) for role, text in turns.items()]
    return Request("chat", {}, Chat(messages), user=user)


def catalog(**entry):
    models = [{"name": name, "backend": name, "alias": name.upper()} for name in ("v1", "v2", "v3")]
    settings = settings_from({"models": [{"name": "chat", **entry}, *models]}, {})
    return Catalog(settings, lambda options, _: SimpleNamespace(name=options.name))


def sides(requests, **weights):
    (split,) = catalog(split=weights).splits
    return [split.side(request).name for request in requests]


def opening(number, **more):
    said = Message("user", [Text(f"Question {number}")])
    return Request("chat", {}, Chat([*chat(**more).input.messages, said]))


OPENINGS = [opening(number, system="Be brief.") for number in range(10_000)]


def test_95_to_5_is_within_a_point_and_no_conversation_changes_sides():
    first = sides(OPENINGS, v1=95, v2=5)
    assert 400 <= first.count("v2") <= 600
    later = [opening(number, system=f"It is {number} o'clock.") for number in range(10_000)]
    for request in later:
        request.input.messages.extend(chat(assistant="Well?", user_="Go on.").input.messages)
    assert sides(later, v2="5%", v1="95%") == first


def test_a_shift_moves_only_as_many_as_it_must():
    moves = Counter(zip(sides(OPENINGS, v1=95, v2=5), sides(OPENINGS, v1=3, v2=1), strict=True))
    assert moves["v2", "v1"] == 0 and 1900 <= moves["v1", "v2"] <= 2100
    added = zip(sides(OPENINGS, v1=1, v2=1), sides(OPENINGS, v1=45, v2=45, v3=10), strict=True)
    moved = [after for before, after in added if before != after]
    assert set(moved) == {"v3"} and 900 <= len(moved) <= 1100
    assert set(sides(OPENINGS, v1=1, v2=0)) == {"v1"}


def test_the_sides_are_the_same_in_every_process_and_release():
    assert (
        "".join(side[1] for side in sides(OPENINGS[:24], v1=1, v2=1)) == "211211112212121212112112"
    )


def test_the_same_opening_from_other_users_is_another_conversation():
    assert len(set(sides([chat(str(n), user_="Hi") for n in range(30)], v1=1, v2=1))) == 2


def test_raw_prompts_spread_despite_a_shared_start_and_stay_together_for_one_user():
    prompts = [("Example. " * 5000 + str(number),) for number in range(30)]
    for user, count in ((None, 2), ("ann", 1)):
        requests = [Request("raw", {}, prompt, user=user) for prompt in prompts]
        assert len(set(sides(requests, v1=1, v2=1))) == count


def test_token_ids_go_to_the_side_that_tokenizes():
    requests = [None, *(Request("raw", {}, ([number],)) for number in range(30))]
    assert set(sides(requests, v1=49, v2=51)) == {"v2"}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"split": {"v11": 1}}, "there is no model 'v11'; did you mean v1?"),
        ({"split": {"chat": 1}}, "'chat' is a split too"),
        ({"split": {"v1": 1, "V1": 1}}, "is there twice"),
        ({"split": {"v1": 0}}, "a weight above 0"),
        ({"split": {}}, "a weight above 0"),
        ({"split": {"v1": -1, "v2": 5}}, "split.v1: Input should be greater than or equal to 0"),
        ({"split": {"v1": "nan"}}, "split.v1: "),
        ({"split": {"v1": 1}, "backend": "a"}, "a split has no backends of its own"),
    ],
)
def test_a_wrong_split_is_named(entry, message):
    with pytest.raises(SetupError) as caught:
        catalog(**entry)
    assert message in str(caught.value)
