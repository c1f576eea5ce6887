"""The workload that every side of a comparison runs.

It imports only NumPy, because each side has its own virtual environment.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

ROWS = 10_000_000
BATCH = 4096
BAG = 8
LR = 0.1
EPS = 1e-10


class Table(Protocol):
    """One side's table. Its constructor takes a dim, and fills it from `first_rows`."""

    def prepare(self, keys: np.ndarray) -> Any:
        """Converts a batch of keys to the form that `step` takes. This is not timed."""

    def step(self, batch: Any) -> Any:
        """Looks the batch up, applies `gradients` to its rows, and returns the lookup's result."""

    def use_threads(self, count: int) -> None: ...


def batches() -> np.ndarray:
    return np.random.default_rng(0).integers(ROWS, size=(2048, BATCH))


def gradients(count: int, dim: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, dim), np.float32)


def first_rows(dim: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields all keys in order, a chunk at a time, with their initial weights."""
    pattern = np.random.default_rng(2).uniform(-0.1, 0.1, (100_000, dim)).astype(np.float32)
    for first in range(0, ROWS, len(pattern)):
        yield np.arange(first, first + len(pattern)), pattern + np.float32(first / ROWS)
