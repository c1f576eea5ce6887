"""Compares a table in the trainer's process with those of PyTorch, FBGEMM and TensorFlow."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.figures import ROOT, Cell, compare, python_of


class Side:
    """One side of a comparison: a process that serves requests, as in bench/sides/orders.py."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout and self._process.stdout.readline():
            return json.loads(answer)
        raise subprocess.CalledProcessError(self._process.wait(), self._process.args)

    def outputs(self, *work: Any) -> np.ndarray:
        """Trains for a few steps, and returns what the lookups gave."""
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self.ask("check", *work, file.name)
            return np.load(file.name)


@contextmanager
def start(python: Path | str, module: str, *arguments: str) -> Iterator[Side]:
    command = [python, "-m", f"bench.sides.{module}", *arguments]
    pipe = subprocess.PIPE
    # Put the peers' tables on huge pages, as sparsekv's rows are. Only TFRA gets the glibc
    # setting, because it slows PyTorch down.
    env = os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}
    if arguments[0].startswith("tfra"):
        env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    with subprocess.Popen(
        command, cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True
    ) as process:
        yield Side(process)


def beside(
    ours: str,
    python: Path | str,
    theirs: str,
    threads: Mapping[str, int],
    floor: float,
    aim: float,
) -> Iterator[Cell]:
    for dim in (16, 64):
        with ExitStack() as stack:
            store = stack.enter_context(start(sys.executable, "worker", ours, str(dim)))
            peer = stack.enter_context(start(python, "worker", theirs, str(dim)))
            np.testing.assert_allclose(store.outputs(), peer.outputs(), atol=1e-5)
            sides = {"sparsekv": partial(store.ask, "trial", 1)}
            sides |= {name: partial(peer.ask, "trial", count) for name, count in threads.items()}
            yield from compare("M keys/s", f"Dim {dim}", sides, 5, floor, aim)


def beside_torch() -> Iterator[Cell]:
    threads = {"PyTorch, 1 thread": 1, "PyTorch, 2 threads": 2}
    return beside("ours:Bags", sys.executable, "pytorch:Bags", threads, floor=3.5, aim=6)


def beside_fbgemm() -> Iterator[Cell]:
    threads = {"FBGEMM, 1 thread": 1, "FBGEMM, 2 threads": 2}
    return beside("ours:RowwiseBags", python_of("fbgemm"), "fbgemm:Bags", threads, floor=0.5, aim=1)


def beside_tfra() -> Iterator[Cell]:
    return beside("ours:Rows", python_of("tfra"), "tfra:Rows", {"TFRA": 0}, floor=2, aim=5)
