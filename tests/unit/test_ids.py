"""A prompt's ids behave as the list that they stand for."""

import random
from sys import getsizeof

import orjson

from gateway.core import large_json
from gateway.core.ids import PromptIds


def test_joined_runs_equal_the_joined_lists():
    chance = random.Random(0)
    for _ in range(300):
        lists = [
            [chance.randrange(10 ** chance.randint(0, 9)) for _ in range(chance.randint(0, 4))]
            for _ in range(chance.randint(0, 4))
        ]
        whole = [id for one in lists for id in one]
        ids = PromptIds.joined([PromptIds.of(one) for one in lists])
        assert (list(ids), len(ids), bool(ids)) == (whole, len(whole), bool(whole))
        assert orjson.dumps(ids.as_json()) == large_json.dumps(ids.as_json()) == orjson.dumps(whole)
        for count in (1, 2, len(whole) + 1, 16):
            assert ids.last(count) == whole[-count:]


def test_the_size_that_a_memo_counts_includes_the_ids():
    assert 6000 < getsizeof(PromptIds.of([12345] * 1000)) < 6200
