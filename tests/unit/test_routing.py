"""The choice of replica: by what is cached, by load, and alike on every gateway."""

import random
from collections import Counter
from time import monotonic

import pytest

from gateway.config.settings import ModelOptions
from gateway.core.messages import Message, Text
from gateway.upstream.conduct import Visit
from gateway.upstream.replica import Replica
from gateway.upstream.routing import router as routing
from gateway.upstream.routing.affinity import NO_PREFIX, affinity_of, unrendered
from gateway.upstream.routing.router import Router


def text(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


def chat(system, *turns, scope="", streams=True):
    messages = [Message("system", [Text(system)])]
    messages += [Message(("user", "assistant")[n % 2], [Text(one)]) for n, one in enumerate(turns)]
    return affinity_of(unrendered(messages), messages, scope, streams=streams)


def session(seed, system, turns):
    """Each turn of a conversation that grows by 4 KB."""
    history = [text(f"{seed}/{n}", 200 if n % 2 else 4000) for n in range(2 * turns)]
    return [chat(system, *history[: 2 * turn + 1]) for turn in range(turns)]


class Gateway:
    """A router with its own view of the replicas, which it names by their numbers."""

    def __init__(self, count):
        self.router = Router()
        self.replicas = [Replica(f"http://r{n}.test", ModelOptions()) for n in range(count)]

    def choice(self, affinity):
        return self.replicas.index(self.router.choose(self.replicas, affinity))

    def start(self, affinity, on=None, written=0):
        replica = self.replicas[self.choice(affinity) if on is None else on]
        replica.load += 1
        return self.router.begin(Visit(replica, monotonic(), written=written), affinity)

    def send(self, affinity, on=None, cached=None):
        booking = self.start(affinity, on, written=1)
        booking.visit.replica.load -= 1
        booking.visit.cached_tokens = cached
        self.router.end(booking)
        return self.replicas.index(booking.visit.replica)


SYSTEM = text("system", 24_000)
QUESTIONS = [text(number, 400) for number in range(1000)]


def test_short_conversations_spread_evenly_and_only_a_lost_replicas_move():
    five, four = Gateway(5), Gateway(4)
    homes = {one: five.choice(chat("Be brief.", one)) for one in QUESTIONS}
    assert all(160 < count < 240 for count in Counter(homes.values()).values())
    moved = {one for one in QUESTIONS if four.choice(chat("Be brief.", one)) != homes[one]}
    assert moved == {one for one in QUESTIONS if homes[one] == 4}


def test_those_who_share_a_system_prompt_meet_on_any_gateway():
    homes = set()
    for system in [text(seed, 8000) for seed in range(30)]:
        [home] = {Gateway(4).send(chat(system, question)) for question in QUESTIONS[:4]}
        homes.add(home)
    assert homes == {0, 1, 2, 3}


@pytest.mark.parametrize("spell", [str, lambda text: list(text.encode())], ids=["text", "ids"])
def test_the_longest_prefix_wins(spell):
    for longest in range(4):
        gateway = Gateway(4)
        for place in range(4):
            shared = SYSTEM[: 20_000 if place == longest else 12_000]
            gateway.send(affinity_of(spell(shared + text(place, 4000))), on=place)
        assert gateway.choice(affinity_of(spell(SYSTEM))) == longest


def test_a_prefix_matches_only_within_its_salt():
    ours, theirs = (chat(SYSTEM, "Hello", scope=salt) for salt in "ab")
    assert not {*ours.blocks} & {*theirs.blocks}
    gateway = Gateway(8)
    elsewhere = (gateway.choice(theirs) + 1) % 8
    gateway.send(ours, on=elsewhere)
    assert gateway.choice(ours) == elsewhere != gateway.choice(theirs)


def test_a_session_is_found_again_by_gateways_that_did_not_see_its_last_turn():
    gateways, homes = [Gateway(8) for _ in range(4)], set()
    for seed in range(20):
        turns = session(seed, SYSTEM[:4000], 10)
        visited = [gateways[n % 4].send(turn) for n, turn in enumerate(turns)]
        assert len(set(visited[3:])) == 1
        homes.add(visited[-1])
    assert len(homes) > 5


def test_a_session_that_had_to_move_stays_where_it_went():
    gateway, turns = Gateway(4), session(0, SYSTEM, 8)
    for turn in turns[:4]:
        home = gateway.send(turn)
    moved = gateway.send(turns[4], on=(home + 1) % 4)
    assert [gateway.send(turn) for turn in turns[5:]] == [moved] * 3


@pytest.mark.parametrize(("waiting", "stays"), [(8_000, True), (400_000, False)])
def test_unread_tokens_outweigh_a_cache_until_the_first_token(waiting, stays):
    gateway, ours = Gateway(2), chat(SYSTEM, "Hello")
    home = gateway.send(ours)
    other = gateway.start(affinity_of(text("other", waiting)), on=home)
    assert (gateway.choice(ours) == home) is stays
    other.visit.written = 1
    assert gateway.choice(ours) == home


def test_an_unstreamed_prompt_is_taken_to_be_read_in_time():
    gateway, ours = Gateway(2), chat(SYSTEM, "Hello")
    home = gateway.send(ours)
    other = gateway.start(affinity_of(text("other", 400_000), streams=False), on=home)
    assert gateway.choice(ours) != home
    other.visit.sent -= 60
    assert gateway.choice(ours) == home


def test_a_hot_prefix_spreads_as_far_as_its_load_needs():
    for running, least, most in [(2, 1, 1), (16, 2, 4), (200, 8, 8)]:
        gateway = Gateway(8)
        for question in QUESTIONS[:running]:
            gateway.start(chat(SYSTEM, question), written=1)
        assert least <= sum(replica.load > 0 for replica in gateway.replicas) <= most
    assert max(replica.load for replica in gateway.replicas) <= 26


def test_prompts_that_share_nothing_go_to_the_least_loaded():
    gateway = Gateway(4)
    for seed in range(400):  # until it has seen that no system prompt comes again
        gateway.send(chat(text(seed, 4000), "Hello"))
    for seed in range(400, 440):
        gateway.start(chat(text(seed, 4000), "Hello"))
    assert [replica.load for replica in gateway.replicas] == [10] * 4


def test_a_new_prompt_avoids_a_replica_that_was_just_sent_much_but_only_briefly():
    gateway = Gateway(4)
    for seed in range(400):  # until it has seen that no system prompt comes again
        gateway.send(chat(text(seed, 4000), "Hello"))
    new, later = chat(text("new", 4000), "Hello"), monotonic() + 60

    def choice(now):
        return gateway.router.choose(gateway.replicas, new, now)

    usual = choice(later)
    visit = Visit(usual, later, written=1)
    gateway.router.end(gateway.router.begin(visit, chat(text("long", 40_000), "Hello")))
    assert choice(later + 0.1) is not usual and choice(later + 10) is usual


def test_calls_without_a_prefix_take_turns_among_the_least_loaded():
    gateway = Gateway(3)
    assert [gateway.send(NO_PREFIX) for _ in range(6)] == [0, 1, 2] * 2
    gateway.start(NO_PREFIX, on=1)
    assert [gateway.send(NO_PREFIX) for _ in range(4)] == [0, 2] * 2


@pytest.mark.parametrize(("cached", "trusted"), [(None, True), (1000, True), (0, False)])
def test_an_engine_that_has_evicted_shows_what_else_is_gone(cached, trusted):
    gateway, ours, witness = Gateway(2), chat(SYSTEM, "Hello"), affinity_of(text("witness", 4000))
    away = 1 - gateway.choice(ours)
    gateway.send(ours, on=away)
    gateway.send(affinity_of(text("filler", 100_000)), on=away)
    gateway.send(witness, on=away)
    gateway.send(affinity_of(text("more", 20_000)), on=away)
    gateway.send(witness, on=away, cached=cached)
    assert (gateway.choice(ours) == away) is trusted


def test_an_engine_without_a_prefix_cache_is_chosen_by_load_until_it_shows_one():
    gateway, ours = Gateway(2), chat(SYSTEM, "Hello")
    for _ in range(20):
        home = gateway.send(ours, cached=0)
    gateway.start(NO_PREFIX, on=home)
    assert gateway.choice(ours) != home
    gateway.send(ours, on=home, cached=6000)
    assert gateway.choice(ours) == home


def test_a_replica_that_died_is_taken_to_be_empty():
    gateway, ours = Gateway(2), chat(SYSTEM, "Hello")
    home = gateway.choice(ours)
    gateway.send(ours, on=1 - home)
    gateway.router.note_death(gateway.replicas[1 - home])
    assert gateway.choice(ours) == home


def test_memory_is_bounded_and_keeps_the_newest(monkeypatch):
    monkeypatch.setattr(routing, "_MOST_BLOCKS", 1000)
    gateway, ours = Gateway(2), chat(SYSTEM, "Hello")
    away = 1 - gateway.choice(ours)
    for seed in range(100):
        gateway.send(affinity_of(text(seed, 20_000)))
        gateway.send(ours, on=away)
        assert sum(map(len, gateway.router._ledgers.values())) <= 1000
    assert gateway.choice(ours) == away
    assert not gateway.router._running


@pytest.mark.parametrize("prompt", ["", "\ud800" * 300, [2**70] * 300, "x" * 3_000_000], ids=len)
def test_any_prompt_is_routed_by_few_blocks(prompt):
    affinity, gateway = affinity_of(prompt), Gateway(3)
    assert len(affinity.blocks) <= 144
    assert gateway.send(affinity) == gateway.send(affinity)
