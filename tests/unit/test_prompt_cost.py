"""No count in a chat multiplies another without a bound, and rendering can be abandoned."""

import random
import threading

import pytest

from gateway.core.checkpoint import Abandoned, checkpoint, run_briefly, run_until
from gateway.raw.fitting.fitter import Fitter
from gateway.raw.model import guard, sandbox
from gateway.raw.model.guard import MARK, Guard, unmark
from gateway.raw.model.sandbox import TooCostly
from gateway.raw.model.template import ChatTemplate, TemplateInput

EACH = "{% for m in messages %}{{ m.content }}{% endfor %}"
QUADRATIC = "{% for m in messages %}{% for n in messages %}{% endfor %}{{ m.content }}{% endfor %}"


def turns(count, text="x"):
    return TemplateInput([{"role": "user", "content": text}] * count)


def test_a_quadratic_template_takes_a_long_history_and_refuses_an_absurd_one():
    template = ChatTemplate(QUADRATIC, {})
    with pytest.raises(TooCostly, match="prompt is too long") as caught:
        Fitter(template, with_tools=False, spell=None).render(turns(30_000))
    assert sandbox._meter.steps < 100_000  # it was foreseen
    assert caught.value.code == "context_length_exceeded"
    assert template.render(turns(1000)) == "x" * 1000


@pytest.mark.parametrize("bound", ["_MOST_STEPS", "_MOST_SECONDS"])
def test_work_that_was_not_foreseen_is_bounded_too(monkeypatch, bound):
    monkeypatch.setattr(sandbox, bound, {"_MOST_STEPS": 10_000, "_MOST_SECONDS": 0.01}[bound])
    nested = "{% for a in messages %}" * 5 + "{% endfor %}" * 5
    with pytest.raises(TooCostly):
        ChatTemplate(nested, {}).render(turns(20))


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ messages[0].content }}{% endfor %}",
        "{% set all %}{% for m in messages %}{{ messages[0].content }}{% endfor %}{% endset %}",
        "{% macro all() %}" + EACH + "{% endmacro %}{{ all() | length }}",
    ],
)
def test_text_that_a_template_repeats_is_bounded(source):
    with pytest.raises(TooCostly, match="characters"):
        ChatTemplate(source, {}).render(turns(100, "x" * 2**20))


def test_a_long_loop_knows_its_place_as_a_short_one_does():
    source = (
        "{% for m in messages if m.content %}{% if loop.last %}{{ loop.length }} {{ loop.index }}"
        "{{ loop.previtem.content }}{% endif %}{% endfor %}{% for m in nothing %}{% else %}!"
        "{% endfor %}"
    )
    template = ChatTemplate(source, {})
    assert [template.render(turns(count)) for count in (3, 300)] == ["3 3x!", "300 300x!"]


@pytest.mark.parametrize(
    "work",
    [
        lambda: ChatTemplate(EACH, {}).render(turns(200)),
        lambda: Guard(["<s>"], MARK).protect("<s>"),
        lambda: list(Guard(["<s>"], MARK).split("<s>")),
    ],
)
def test_work_ends_when_its_caller_has_left(work):
    left = threading.Event()

    def leave_and_work():
        left.set()
        work()

    try:
        with pytest.raises(Abandoned):
            run_until(left, leave_and_work)
    finally:
        left.clear()


def test_brief_work_is_given_up_when_its_time_is_over_and_later_work_is_not():
    def work():
        return ChatTemplate(EACH, {}).render(turns(200))

    assert run_briefly(3600, work) == "x" * 200
    assert run_briefly(-1, work) is None
    checkpoint()


def test_every_spelling_is_broken_wherever_the_slices_fall(monkeypatch):
    controls = ["<s>", "<<s>>", "<s>>", "[A]", "]<", "<s"]
    marking, chance = Guard(controls, MARK), random.Random(1)
    for _ in range(500):
        monkeypatch.setattr(guard, "_SLICE", chance.randint(1, 9))
        text = "".join(chance.choices([*controls, *"<s>[A]x"], k=12))
        starts = [text.startswith(tuple(controls), at) for at in range(len(text))]
        expected = "".join(one + MARK * found for one, found in zip(text, starts, strict=True))
        assert marking.protect(text) == expected and unmark(expected) == text


def test_the_longest_spelling_is_one_control():
    parts = Guard(["<s", "<s>>"], MARK).split(f"<s>>a{MARK}b<s")
    assert list(parts) == [("<s>>", False), ("ab", True), ("<s", False)]
