"""Puts a benchmark's cells into its section of docs/performance.md, as tables and a chart."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.figures import Cell

_OURS = "#0b6bcb"
_THEIRS = ["#6b7280", "#9ca3af", "#d1d5db", "#e5e7eb"]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.{1 if abs(value) >= 9.95 else 2}f}"


def _target(cell: Cell) -> str:
    limit = f"at least {cell.at_least:g}" if cell.at_most is None else f"at most {cell.at_most:g}"
    return limit if cell.aim is None else f"{limit}, aim {cell.aim:g}"


def _figure(cell: Cell) -> str:
    if len(cell.values) == 1:
        return _number(cell.median)
    return f"{_number(cell.median)} ({_number(min(cell.values))}-{_number(max(cell.values))})"


def describe(cell: Cell) -> str:
    verdict = f"  {_target(cell)}: {'MISSED' if cell.missed else 'ok'}" if cell.judged else ""
    return f"  {cell.line:28} {cell.column:26} {_figure(cell)}{verdict}"


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _table(cells: Sequence[Cell]) -> str:
    columns = _distinct(cell.column for cell in cells)
    rows = [[cells[0].table, *columns, "Target"], ["---"] * (len(columns) + 2)]
    for line in _distinct(cell.line for cell in cells):
        own = {cell.column: cell for cell in cells if cell.line == line}
        targets = [_target(c) + ": **missed**" * c.missed for c in own.values() if c.judged]
        figures = [_figure(own[column]) if column in own else "" for column in columns]
        rows.append([line, *figures, "; ".join(targets)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _draw(cells: Sequence[Cell], path: Path) -> None:
    lines = _distinct(cell.line for cell in cells)
    sides = _distinct(cell.column for cell in cells)
    figure = Figure(figsize=(7.5, 1.1 + 0.17 * len(lines) * (len(sides) + 1)), layout="constrained")
    axes = figure.subplots()
    for index, (side, color) in enumerate(zip(sides, [_OURS, *_THEIRS], strict=False)):
        own = [cell for cell in cells if cell.column == side]
        axes.barh(
            [lines.index(cell.line) * (len(sides) + 1) + index for cell in own],
            [cell.median for cell in own],
            xerr=[[c.median - min(c.values) for c in own], [max(c.values) - c.median for c in own]],
            height=1,
            color=color,
            label=side,
            error_kw={"linewidth": 0.8},
        )
    axes.set_yticks([i * (len(sides) + 1) + (len(sides) - 1) / 2 for i in range(len(lines))], lines)
    axes.invert_yaxis()
    axes.set_xlabel(cells[0].table)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(sides), frameon=False)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": path.name}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()},"
        f" {gibibytes:.0f} GiB, {platform.freedesktop_os_release()['PRETTY_NAME']}"
    )


def publish(page: Path, name: str, cells: Sequence[Cell]) -> None:
    """Replaces the text between <!-- name --> and <!-- /name --> in `page`."""
    text = page.read_text()
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    if start not in text or end not in text:
        raise ValueError(f"{page} lacks the marks {start.strip()} and {end}")
    tables = [[c for c in cells if c.table == table] for table in _distinct(c.table for c in cells)]
    parts = [_table(table) for table in tables]
    derived = {c.column for c in tables[0] if c.judged or c.column in ("Ratio", "Percent")}
    rates = [cell for cell in tables[0] if len(cell.values) > 1 and cell.column not in derived]
    if len(_distinct(cell.column for cell in rates)) > 1:
        _draw(rates, page.parent / "charts" / f"{name}.svg")
        parts.append(f"![The same as a chart](charts/{name}.svg)")
    parts.append(f"From `./dev bench {name}` on {_hardware()}.")
    body = "".join(f"\n{part}\n" for part in parts)
    page.write_text(f"{text[: text.index(start)]}{start}{body}\n{text[text.index(end) :]}")
