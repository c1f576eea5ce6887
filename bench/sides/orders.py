"""How a side's process takes its orders: each request and each answer is a line of JSON."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

TRIAL_SECONDS = 1


def take_standard_output() -> TextIO:
    """Returns it for the answers, and sends what libraries print to standard error."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return answers


def serve(functions: Mapping[str, Callable[..., Any]], answers: TextIO) -> None:
    """A request is a list of a function's name and its arguments."""
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(functions[name](*arguments)), file=answers, flush=True)


def steps_per_second(step: Callable[[Any], Any], batches: Iterator[Any]) -> float:
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TRIAL_SECONDS:
        step(next(batches))
        steps += 1
    return steps / seconds


def wait_until_idle() -> float:
    """Waits until this process uses almost no CPU. Returns the seconds for which it was busy."""
    look, looks = 0.05, 0
    while True:
        before = time.process_time()
        time.sleep(look)
        if time.process_time() - before < look / 10:
            return looks * look
        looks += 1
