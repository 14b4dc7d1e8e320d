"""What a scenario measured, and what it found wrong."""

import json
from dataclasses import dataclass, field

from benchmarks.tables import number, print_table


@dataclass
class Findings:
    settings: dict[str, object] = field(default_factory=dict)  # those that are not defaults
    figures: dict[str, float] = field(default_factory=dict)
    inputs: dict[str, dict[str, float]] = field(default_factory=dict)  # figures for each input
    problems: list[str] = field(default_factory=list)

    def at_most(self, figure: str, value: float, most: float) -> None:
        self.figures[figure] = value
        if value > most:
            self.problems.append(f"{figure}: {number(value)}, and at most {most:g} is allowed")

    def at_least(self, figure: str, value: float, least: float = 1) -> None:
        """For what proves that a scenario did what it claims."""
        self.figures[figure] = value
        if value < least:
            self.problems.append(f"{figure}: {number(value)}, and at least {least:g} is needed")

    def print(self, title: str) -> None:
        rows = [[figure, number(value)] for figure, value in self.figures.items()]
        print_table(f"{title}: {'FAILED' if self.problems else 'passed'}", ["", "Value"], rows)
        if self.inputs:
            rows = [[name, *map(number, row.values())] for name, row in self.inputs.items()]
            print_table("By input", ["", *next(iter(self.inputs.values()))], rows)
        print(f"Settings beyond the defaults: `{json.dumps(self.settings)}`\n")
        print("".join(f"- {problem}\n" for problem in self.problems), end="", flush=True)
