"""Keys and entries outlive a release in Redis, so version 1 of both is pinned here."""

import json
import tracemalloc

import pytest

from gateway.cache.entry import dump_entry, load_entry
from gateway.cache.key import cache_key
from gateway.cache.stores import MemoryStore
from gateway.core.events import Delta, Finish, Token, ToolCallPart
from gateway.core.messages import Reasoning, Text
from gateway.core.vectors import Result
from tests.support.requests import chat_request

ENTRY = (
    b'[{"index":0,"text":"a","tokens":[{"text":"ab","id":5,"logprob":-0.5,"special":false,"top":'
    b'[{"text":"c","id":null,"logprob":-1.0,"special":false,"top":[],"span":1,"utf8":[99],'
    b'"shown":null}],"span":2,"utf8":null,"shown":"a"}],"finish":{"cause":"stop",'
    b'"prompt_tokens":7,"completion_tokens":5,"seed":1,"empty":false,"cacheable":true,'
    b'"reasoning_tokens":3,"calls":1,"problem":null},"echo":"p","prefill":[{"text":"p","id":9,'
    b'"logprob":null,"special":false,"top":[],"span":1,"utf8":null,"shown":null}],'
    b'"reasoning":"hm","calls":[{"index":0,"name":"f","arguments":"{}"}]}]'
)


def test_a_version_1_entry_opens_whole():
    (choice,) = load_entry(ENTRY, 1)
    top = [Token("c", None, -1.0, utf8=[99], top=[])]
    assert choice == Delta(
        index=0,
        parts=[Reasoning("hm"), Text("a"), ToolCallPart(0, "f", "{}")],
        tokens=[Token("ab", 5, -0.5, top=top, span=2, shown="a")],
        finish=Finish("stop", 7, 5, seed=1, reasoning_tokens=3, calls=1),
        echo="p",
        prefill=[Token("p", 9, None, top=[])],
    )
    assert load_entry(dump_entry([choice]), 1) == [choice]
    assert load_entry(ENTRY, 2) is None


def test_parts_keep_their_order_in_a_form_that_version_1_reads():
    parts = [Text("a"), ToolCallPart(0, "f", "{}"), Reasoning("hm"), Text("bc")]
    choice = Delta(0, parts, finish=Finish("stop", 1, 1, calls=1, stop="END"))
    entry = dump_entry([choice])
    assert load_entry(entry, 1) == [choice]
    (stored,) = json.loads(entry)
    calls = [{"index": 0, "name": "f", "arguments": "{}"}]
    assert (stored["text"], stored["reasoning"], stored["calls"]) == ("abc", "hm", calls)


def test_a_version_1_key_stays_the_same():
    body = {"seed": 1, "messages": [{"role": "user", "content": "Hi", "name": None}]}
    request = chat_request(body)
    assert cache_key(request, ["prompt"], "model", "caller") == (
        "gateway:1:20abb9d1ece43e7c6d12ae5faf0cdd5b5f1c38bdeb5a34bb995004639215f801"
    )


async def test_memory_keeps_the_most_recently_used_within_its_size():
    store = MemoryStore(max_bytes=3000)
    for name in "ab":
        await store.set(name, b"x" * 1000, 60)
    await store.get("a")
    await store.set("c", b"x" * 1000, 60)
    await store.set("huge", b"x" * 3000, 60)
    assert [bool(await store.get(name)) for name in ("a", "b", "c", "huge")] == [1, 0, 1, 0]


async def test_vectors_share_the_memory_with_answers_and_are_never_read_as_one():
    store, vector = MemoryStore(max_bytes=3000), Result(b"x" * 1000, 7)
    await store.set("old", b"x" * 1000, 60)
    await store.set_results({"a": vector, "b": vector}, 60)
    await store.set("new", b"x" * 1000, 60)
    assert await store.get_results(["a", "b", "new"]) == [None, vector, None]
    assert [bool(await store.get(name)) for name in ("old", "b", "new")] == [0, 0, 1]


async def put_answer(store, key, length):
    await store.set(key, dump_entry([Delta(0, [Text("x" * length)])]), 60)


async def put_vector(store, key, length):
    await store.set_results({key: Result(b"x" * length, 300 + length)}, 60)


@pytest.mark.parametrize("put", [put_answer, put_vector])
@pytest.mark.parametrize("length", [5, 300, 1000, 10_000])
async def test_a_full_memory_store_takes_no_more_than_its_size(put, length):
    size = 2**20
    tracemalloc.start()
    try:
        store = MemoryStore(size)
        for number in range(4000):
            await put(store, f"gateway:1:{number:064}", length)
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    # Other tests' servers allocate in their threads meanwhile.
    ours = [tracemalloc.Filter(True, files) for files in (__file__, "*/gateway/cache/*")]
    taken = sum(trace.size for trace in snapshot.filter_traces(ours).traces)
    assert 0.6 * size < taken < 1.05 * size
