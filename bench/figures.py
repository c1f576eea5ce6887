"""The results of a benchmark, as cells of the tables in docs/performance.md."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = ROOT / "build" / "bin" / "sparsekv"


@dataclass(frozen=True)
class Cell:
    table: str
    line: str
    column: str
    values: list[float]  # One from each trial.
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def judged(self) -> bool:
        return self.at_least is not None or self.at_most is not None

    @property
    def missed(self) -> bool:
        return (self.at_least is not None and self.median < self.at_least) or (
            self.at_most is not None and self.median > self.at_most
        )


def compare(
    table: str,
    line: str,
    sides: Mapping[str, Callable[[], float]],
    trials: int,
    floor: float,
    aim: float | None,
) -> list[Cell]:
    """Alternates the sides' trials. The first side must be `floor` times the best other one."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(trials):
        for name, run_trial in sides.items():
            rates[name].append(run_trial())
    ours, *others = cells = [Cell(table, line, name, each) for name, each in rates.items()]
    best = max(others, key=lambda cell: cell.median)
    ratios = [above / below for above, below in zip(ours.values, best.values, strict=True)]
    return [*cells, Cell(table, line, "Ratio", ratios, at_least=floor, aim=aim)]


def python_of(peer: str) -> Path:
    """The Python of the virtual environment that ./dev has made for `peer`."""
    return ROOT / ".peers" / peer / "bin" / "python"
