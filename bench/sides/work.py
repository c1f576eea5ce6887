"""The work that every side does. It imports only NumPy, which all their environments have."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

ROWS = 10_000_000
BATCH = 4096
BAG = 8
LR = 0.1
EPS = 1e-10


class Table(Protocol):
    """Made from a dim, with the rows of first_rows."""

    def prepare(self, keys: np.ndarray) -> Any:
        """A batch, in the form that step takes."""

    def step(self, batch: Any) -> Any:
        """Looks the batch up, trains it by `gradients`, and returns what the lookup gave."""

    def use_threads(self, count: int) -> None: ...


def batches() -> np.ndarray:
    return np.random.default_rng(0).integers(ROWS, size=(2048, BATCH))


def gradients(count: int, dim: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, dim), np.float32)


def first_rows(dim: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of keys in order, with their weights."""
    pattern = np.random.default_rng(2).uniform(-0.1, 0.1, (100_000, dim)).astype(np.float32)
    for first in range(0, ROWS, len(pattern)):
        yield np.arange(first, first + len(pattern)), pattern + np.float32(first / ROWS)
