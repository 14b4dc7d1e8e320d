"""From samples to tables, verdicts on the budgets, and a chart."""

from statistics import median

from benchmarks.cost.sections import (
    ADDED_LATENCY,
    AGENT_CPU,
    CHAT_CPU,
    EMBEDDING_LOADS,
    HELD_MEMORY,
    HIT_CPU,
    LOADED_MEMORY,
    REQUEST_CPU,
    TOKEN_CPU,
)
from benchmarks.tables import number, print_table

# Samples by figure, then by row.
Figures = dict[str, dict[str, list[float]]]

# Mid tones, which read on white and on black.
_INK, _OTHERS, _OURS = "#768390", "#9aa5b1", "#2f81f7"
_NAMES = {"relay": "bare Python relay", "smg": "SMG (Rust)", "litellm": "LiteLLM"}


def print_figures(title: str, figures: Figures) -> None:
    names = next(iter(figures.values()))
    rows = [[name, *(_spread(figure[name]) for figure in figures.values())] for name in names]
    print_table(title, ["", *figures], rows)


def _spread(samples: list[float]) -> str:
    spread = f" ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else ""
    return number(median(samples)) + spread


def budgets(figures: Figures) -> list[tuple[str, float, float]]:
    """Those that this run can judge: the words, the gateway's figure, and the most allowed."""

    def of(figure: str, name: str = "gateway", times: float = 1) -> float | None:
        samples = figures.get(figure, {}).get(name)
        return median(samples) * times if samples else None

    shares = (
        ("twice", "relay", 2),
        ("1.25 times", "smg", 1.25),
        ("a fifteenth of", "litellm", 1 / 15),
    )
    every = [
        (f"{figure}: at most {share} {name}'s", of(figure), of(figure, name, times))
        for figure in (REQUEST_CPU, TOKEN_CPU)
        for share, name, times in shares
    ]
    for figure in (AGENT_CPU, CHAT_CPU):
        every.append((f"{figure}: at most 1.5 times smg's", of(figure), of(figure, "smg", 1.5)))
    for figure in EMBEDDING_LOADS:
        words = f"Embedding {figure}: at most a tenth of litellm's"
        every.append((words, of(figure), of(figure, "litellm", 0.1)))
    hit = f"{HIT_CPU}: from memory, at most smg's per request"
    every.append((hit, of(HIT_CPU, "memory"), of(REQUEST_CPU, "smg")))
    every.append((f"{ADDED_LATENCY}: under 1", of(ADDED_LATENCY), 1))
    for figure, most in ((LOADED_MEMORY, 150), (HELD_MEMORY, 400)):
        # Memory climbs while the cache fills, so a median would flatter it.
        peak = max(figures.get(figure, {}).get("gateway", []), default=None)
        every.append((f"{figure}: always under {most}", peak, most))
    return [(words, ours, most) for words, ours, most in every if ours is not None and most]


def print_budgets(figures: Figures) -> None:
    rows = [
        [words, number(ours), number(most), "met" if ours <= most else "**missed**"]
        for words, ours, most in budgets(figures)
    ]
    if rows:
        print_table("Budgets", ["Budget", "Gateway", "Allowed", "Verdict"], rows)


def chart(figures: Figures) -> str:
    """Two panels of bars, on linear scales. A bar that would dwarf the rest is drawn broken."""
    names = sorted(figures[REQUEST_CPU], key=lambda name: median(figures[REQUEST_CPU][name]))
    shapes = [
        _text(122, 47 + 26 * row, _NAMES.get(name, name), name == "gateway", "end")
        for row, name in enumerate(names)
    ]
    for left, figure in ((132, REQUEST_CPU), (432, TOKEN_CPU)):
        values = [median(figures[figure][name]) for name in names]
        longest = max(value for value in values if value <= 5 * median(values))
        scale = (225 if longest == max(values) else 160) / longest
        shapes.append(_text(left, 18, figure, bold=True))
        for row, (name, value) in enumerate(zip(names, values, strict=True)):
            shapes += _bar(left, 34 + 26 * row, value, scale, name == "gateway", value > longest)
    height = 38 + 26 * len(names)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" role="img" '
        f'viewBox="0 0 720 {height}" font-family="system-ui, sans-serif" font-size="13" '
        f'fill="{_INK}">\n<title>CPU per request and per streamed token; less is better</title>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _bar(x: int, y: int, value: float, scale: float, ours: bool, broken: bool) -> list[str]:
    width = 225 if broken else max(1, round(value * scale))
    outline = f"M{x} {y}h{width}v17h-{width}z"
    if broken:
        outline = f"M{x} {y}h196l-7 17h-189zM{x + 202} {y}h23v17h-30z"
    bar = f'<path d="{outline}" fill="{_OURS if ours else _OTHERS}"/>'
    return [bar, _text(x + width + 6, y + 13, f"{value:,.0f}", ours)]


def _text(x: int, y: int, words: str, bold: bool, anchor: str = "start") -> str:
    weight = 600 if bold else 400
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{words}</text>'
