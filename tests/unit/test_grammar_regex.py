"""The check, the GBNF and the portable form of a regex all mean what Python's `re` means."""

import random
import re

import pytest

from gateway.core.errors import GatewayError
from gateway.core.request import Format
from gateway.grammar import compile_check, fields, portable_regex, tgi_regex, to_gbnf

ALPHABET = 'abAB01_ -]^"\\\n\r\v\0.٣\u2003中😀'
ATOMS = [
    *'abAB0_ 中😀."',
    *(r"\d \D \w \W \s \S \n \. \\ \] \x01 \U0001F600 [ab] [^a] [^\W0] [a-b0-]".split()),  # noqa: SIM905
    *(r"[\s\S]", r"[^\d\s]", r"[\]^]", r"[A-a]", "[中-丰😀]", r"[^\n😀]"),
]
COUNTS = ["", "", "", "*", "+", "?", "*?", "+?", "{2}", "{0,2}", "{1,}", "{,2}", "{0}"]
GROUPS = ["(", "(", "(?:", "(?i:", "(?s:", "(?-i:"]


def random_pattern(rng, depth=2):
    def piece():
        nested = depth and rng.random() < 0.3
        atom = f"{rng.choice(GROUPS)}{random_pattern(rng, depth - 1)})" if nested else None
        return (atom or rng.choice(ATOMS)) + rng.choice(COUNTS)

    lengths = rng.choices([0, 1, 2, 3], [1, 6, 6, 2], k=rng.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(length)) for length in lengths)


class Gbnf:
    """Reads the right-linear grammars that the gateway writes, and refuses any other syntax."""

    CHAR = r"[A-Za-z0-9]|\\x[0-9A-F]{2}|\\U[0-9A-F]{8}"

    def __init__(self, text):
        root, *rules = text.splitlines()
        assert root == "root ::= s0"
        self.moves, self.ends = {}, set()
        for rule in rules:
            name, options = rule.split(" ::= ")
            self.moves[name] = []
            for option in options.split(" | "):
                if option == '""':
                    self.ends.add(name)
                    continue
                members, target = re.fullmatch(r"\[(.+)\] (s\d+)", option).groups()
                assert re.fullmatch(f"(?:(?:{self.CHAR})(?:-(?:{self.CHAR}))?)+", members)
                self.moves[name].append((re.compile(f"[{members}]"), target))

    def matches(self, text):
        state = "s0"
        for char in text:
            targets = [target for chars, target in self.moves[state] if chars.match(char)]
            if not targets:
                return False
            (state,) = targets  # never ambiguous
        return state in self.ends

    def wander(self, rng):
        state, text = "s0", ""
        while len(text) < 7 and not (state in self.ends and rng.random() < 0.3):
            steps = [(c, to) for chars, to in self.moves[state] for c in chars.findall(ALPHABET)]
            if not steps:
                break
            char, state = rng.choice(steps)
            text += char
        return text


def cases(seed, count):
    """Patterns, each with texts that match or nearly match."""
    rng = random.Random(seed)
    for _ in range(count):
        start = rng.choice(["", "", "", "^", "(?i)", "(?s)", r"\A"])
        pattern = start + random_pattern(rng) + rng.choice(["", "", "$"])
        try:
            grammar = Gbnf(to_gbnf(Format(regex=pattern)))
        except GatewayError as error:
            assert "empty" in error.message, pattern
            continue
        texts = [grammar.wander(rng) for _ in range(8)]
        for text in texts[:]:
            at = rng.randint(0, len(text))
            texts += [text[:at] + rng.choice(ALPHABET) + text[at + rng.randint(0, 1) :]]
            texts += [text[:at], text.swapcase()]
        yield pattern, grammar, texts


@pytest.mark.parametrize("seed", range(4))
def test_every_form_means_the_same(seed):
    verdicts = []
    for pattern, grammar, texts in cases(seed, 200):
        format = Format(regex=pattern)
        for text in texts:
            expected = bool(re.fullmatch(pattern, text, re.ASCII))
            assert compile_check(format).complete(text) == expected, (pattern, text)
            assert grammar.matches(text) == expected, (pattern, text)
            # Without re.ASCII, as engines whose \d and \w take all of Unicode would read it.
            assert bool(re.fullmatch(portable_regex(format), text)) == expected, (pattern, text)
            verdicts.append(expected)
    assert min(verdicts.count(True), verdicts.count(False)) > 1000


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_garbage_is_compiled_or_refused():
    rng = random.Random(0)
    pieces = [*"()[]{}|*+?\\^$.-,:=!<>#&~ 019aiuxLNPbZ\n\0\ud800é", "(?", "(?P<", "{1,", "\\N{"]
    compiled = 0
    for _ in range(6000):
        format = Format(regex="".join(rng.choices(pieces, k=rng.randint(1, 7))))
        try:
            Gbnf(to_gbnf(format))
        except GatewayError as error:
            assert error.status == 400
            error.message.encode()
        else:
            re.compile(portable_regex(format).encode().decode())
            compiled += 1
    assert 500 < compiled < 5500


@pytest.mark.parametrize(
    ("pattern", "sent"),
    [
        (".+?\n\nCode:+?", ".+?\n\nCode:+?"),
        ("^[0-9]{3}$", "[0-9]{3}"),
        (r"\A(?:yes|no)\.\Z", r"(?:yes|no)\."),
        (r"5\$", r"5\$"),
        ("[a-z-]+ 中", "[a-z-]+ 中"),
        ("^yes$|^no$", "(yes|no)"),
        (r"\d{3}", "[0-9]{3}"),
        ("[é-\uffff]", "[é-\ud7ff\ue000-\uffff]"),
        (r"[\s\d]", r"[\x09-\x0D\x20\x30-9]"),
        ("(?i)é", "[Éé]"),
        ("(?P<n>a|)b{,2}", "a?b{0,2}"),
    ],
)
def test_the_backend_sees_the_callers_pattern_when_it_is_plain(pattern, sent):
    assert tgi_regex(Format(regex=pattern)) == sent


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        ("", "empty"),
        ("^$", "empty"),
        ("a^b", "anchor"),
        ("(a$)+", "anchor"),
        (r"\bcat", "word boundary"),
        (r"(a)\1", "backreference"),
        ("(?=a)a", "lookahead"),
        ("(?<!a)b", "lookbehind"),
        ("a++", "possessive"),
        (r"\p{L}", r"bad escape \p"),
        ("[[:alpha:]]", "POSIX"),
        ("(a", "bad syntax"),
        (r"[^\s\S]", "matches nothing"),
        (r"a\x00", "NUL"),
        ("a{1001}", "repeat count"),
        ("a{99999999999999999999}", "bad syntax"),
        ("(a{100}){100}", "multiply"),
        ("((a{1000}){1000}){1000}", "multiply"),
        ("[\x01-\U0010fffe]", "classes"),
        pytest.param("a" * 10_001, "longer", id="long"),
        pytest.param("(" * 40 + "a" + ")" * 40, "nest", id="nested"),
        pytest.param("(" * 4000 + "a" + ")" * 4000, "nest", id="past the stack"),
    ],
)
def test_a_refusal_names_the_construct(pattern, named):
    with pytest.raises(GatewayError, match=re.escape(named)) as refusal:
        compile_check(Format(regex=pattern, param="grammar"))
    assert (refusal.value.status, refusal.value.param) == (400, "grammar")


@pytest.mark.parametrize("pattern", ["Name: .{1,100}, City: .{1,100}", "(a|b)*a(a|b){30}"])
def test_only_an_engine_that_needs_an_automaton_refuses_a_large_one(pattern):
    format = Format(regex=pattern)
    assert compile_check(format).problem("c", cut=False)
    assert fields.for_vllm(format) == {"structured_outputs": {"regex": pattern}}
    assert fields.for_sglang(format) == {"regex": pattern}
    for constraint in (fields.for_llamacpp, fields.for_tgi):
        with pytest.raises(GatewayError, match="expand") as refusal:
            constraint(format)
        assert refusal.value.status == 400


@pytest.mark.parametrize("pattern", ["[ab]{20}a[ab]*", ".{20},.*"])
def test_only_tgi_refuses_a_regex_that_is_large_when_read_backwards(pattern):
    format = Format(regex=pattern)
    assert fields.for_llamacpp(format) and fields.for_vllm(format) and fields.for_sglang(format)
    with pytest.raises(GatewayError, match="read from its end") as refusal:
        fields.for_tgi(format)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    "pattern", ["[^,]{20},.*", "[ab]{8}a[ab]*", ".{0,200}", r".{1,200}\n\nCode:"]
)
def test_tgi_takes_a_regex_that_is_small_both_ways(pattern):
    assert tgi_regex(Format(regex=pattern)) == pattern


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("text", ["123 ok", "12", "123\n", " 123", "١٢٣", "12\ud800"])
def test_the_whole_text_must_match_even_when_cut(text, cut):
    check = compile_check(Format(regex="[0-9]{3}$"))
    assert check.problem(text, cut)
    assert check.problem("123", cut) is None


def test_a_pattern_that_backtracks_elsewhere_finishes():
    assert compile_check(Format(regex="(a+)+b")).problem("a" * 1_000_000, False)


@pytest.mark.parametrize("pattern", [r"(?s).{0,1000}", r"(\w+\s?){1,20}", "(a?){300}"])
def test_large_ordinary_patterns_fit_the_limits(pattern):
    assert Gbnf(to_gbnf(Format(regex=pattern))).matches("a" * 200)


def test_a_format_is_compiled_once():
    assert compile_check(Format(regex="a+")) is compile_check(Format(regex="a+", param="other"))
