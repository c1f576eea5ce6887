"""worker MODULE:CLASS DIM: holds one side's table, and serves requests from bench/embedded.py.

A request is a line of JSON, ["check", PATH] or ["trial", THREADS]. Each answer is a line too.
"""

import importlib
import itertools
import json
import os
import sys
import time

import numpy as np

from bench.sides import work

TRIAL_SECONDS = 1


def main() -> None:
    # Keep standard output for the answers, and send what libraries print to standard error.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    module, name = sys.argv[1].split(":")
    make = getattr(importlib.import_module(f"bench.sides.{module}"), name)
    table: work.Table = make(int(sys.argv[2]))
    batches = [table.prepare(keys) for keys in work.batches()]
    endless = itertools.cycle(batches)

    def check(path: str) -> None:
        """Saves the lookups of three passes over ten batches. Later passes show the updates."""
        np.save(path, [np.asarray(table.step(batch)) for batch in batches[:10] * 3])

    def run_trial(threads: int) -> float:
        table.use_threads(threads)
        start, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < TRIAL_SECONDS:
            table.step(next(endless))
            steps += 1
        return steps * work.BATCH / seconds / 1e6

    for line in sys.stdin:
        request, argument = json.loads(line)
        answer = check(argument) if request == "check" else run_trial(argument)
        print(json.dumps(answer), file=answers, flush=True)


main()
