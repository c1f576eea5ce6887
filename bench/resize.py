"""What a resize costs a trainer, and how long it takes. All processes share this machine."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import sparsekv as skv
from bench.copies import filled_cluster, training
from bench.figures import Cell
from tests.python.copies_support import Cluster, poll

ROWS = 14_000_000  # Of 144 bytes each.
COUNTS = (3, 2, 3, 2)
# The share of the rows that go to another server, between two shares and three.
CHANGING_SERVERS = 1 / 3
USUAL_SECONDS = 3


@dataclass(frozen=True)
class Trial:
    seconds: float
    longest_pause: float
    training_ratio: float
    save_seconds: float


def _await_quiet_disks(cluster: Cluster) -> None:
    """A new store's first log file lasts until the recovery point that follows a resize."""
    poll(lambda: not list(cluster.root.glob(f"server-*/**/log/{1:020}.log")), 60)


def _trial(cluster: Cluster, kv: skv.Client, count: int) -> Trial:
    began = time.monotonic()
    kv.save_all(cluster.root / "save")
    save_seconds = time.monotonic() - began
    kv.delete_save(cluster.root / "save")
    with training(kv) as ended:
        time.sleep(USUAL_SECONDS)
        began, usual = time.monotonic(), len(ended)
        kv.resize(count)
        seconds, during = time.monotonic() - began, len(ended) - usual
        time.sleep(1)
    _await_quiet_disks(cluster)
    pause = float(np.diff(ended[usual - 1 :]).max())
    return Trial(seconds, pause, during / seconds / (usual / USUAL_SECONDS), save_seconds)


def _trials(rows: int) -> list[Trial]:
    with filled_cluster(1, 3, rows, count=2) as (cluster, kv):
        return [_trial(cluster, kv, count) for count in COUNTS]


def measure() -> Iterator[Cell]:
    small, large = _trials(ROWS // 10), _trials(ROWS)
    table, column = "Between two shares and three", "Measured"
    yield Cell(table, "Seconds for 2 GB", column, [each.seconds for each in large])
    pauses = [each.longest_pause for each in large]
    yield Cell(table, "A trainer's longest pause, seconds", column, pauses, None, 1, 0.1)
    ratios = [each.training_ratio for each in large]
    yield Cell(table, "Its rate, beside the usual", column, ratios, 0.4, None, 0.7)
    for line, share in ("All rows", 1), ("Rows that change servers", CHANGING_SERVERS):
        ratios = [share * each.save_seconds / each.seconds for each in large]
        yield Cell(table, f"{line} a second, beside a save", column, ratios, 0.15, None, 0.4)
    ratios = [above.seconds / below.seconds for above, below in zip(large, small, strict=True)]
    yield Cell(table, "Time beside a tenth of the rows", column, ratios, None, 13, 11)
