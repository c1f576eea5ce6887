"""worker MODULE:CLASS DIM: holds one side's table, and serves requests from bench/embedded.py."""

import importlib
import itertools
import sys

import numpy as np

from bench.sides import orders, work


def main() -> None:
    answers = orders.take_standard_output()
    module, name = sys.argv[1].split(":")
    make = getattr(importlib.import_module(f"bench.sides.{module}"), name)
    table: work.Table = make(int(sys.argv[2]))
    batches = [table.prepare(keys) for keys in work.batches()]
    endless = itertools.cycle(batches)

    def check(path: str) -> None:
        """Saves the lookups of three passes over ten batches. Later passes show the updates."""
        np.save(path, [np.asarray(table.step(batch)) for batch in batches[:10] * 3])

    def trial(threads: int) -> float:
        table.use_threads(threads)
        return orders.steps_per_second(table.step, endless) * work.BATCH / 1e6

    orders.serve({"check": check, "trial": trial}, answers)


main()
