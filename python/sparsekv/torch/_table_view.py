"""A sparse variable as one module sees it, and the reading of all of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsekv import _caches
from sparsekv._arrays import Floats, Keys
from sparsekv._results import VariableStats
from sparsekv._rows import WEIGHTS, type_of
from sparsekv._variables import Columns, SparseVariable

_PIECE_BYTES = 16 << 20


def row_bytes(stats: VariableStats, columns: Sequence[str]) -> int:
    return sum(stats.columns[name] * np.dtype(type_of(name)).itemsize for name in columns)


def pieces(count: int, stats: VariableStats) -> Iterator[slice]:
    """Cuts `count` of the variable's rows into runs that each suit one call."""
    step = _PIECE_BYTES // (8 + row_bytes(stats, list(stats.columns))) + 1
    return (slice(start, start + step) for start in range(0, count, step))


def _empty(count: int, stats: VariableStats, columns: Sequence[str]) -> Columns:
    return {name: np.empty((count, stats.columns[name]), type_of(name)) for name in columns}


@dataclass(frozen=True)
class TableView:
    """`size`, `padding` and `missing` are the module's num_embeddings, padding_idx and missing."""

    variable: SparseVariable
    size: int | None = None
    padding: int | None = None
    missing: Any = "init"

    def stats(self) -> VariableStats:
        """Returns the statistics, once any pass cache has written its rows back."""
        _caches.write_back(self.variable._store, self.variable.name)
        return self.variable._store._rows.fetch(self.variable.name)

    def copy_bytes(self, stats: VariableStats, columns: Sequence[str]) -> int:
        """Returns the size of what `copy` gives."""
        width = row_bytes(stats, columns)
        if self.size is not None and stats.rows <= self.size:
            return self.size * width
        return stats.rows * (8 + width)

    def weights_of_absent(self, keys: Keys) -> Floats:
        """Returns what the module reads for keys that have no rows."""
        weights = self.variable.pull(keys, missing=self.missing)
        weights[keys == self.padding] = 0
        return weights

    def sorted_rows(
        self, stats: VariableStats, columns: Sequence[str], waiting_keys: bool = False
    ) -> tuple[Keys, Columns]:
        """Returns every key that has a row, in order, and these columns of the rows."""
        batches = list(self.variable._store._rows.scan(stats.name, columns, waiting_keys))
        keys = np.concatenate([np.empty(0, np.int64), *(some for some, _ in batches)])
        keys.sort()
        rows = _empty(len(keys), stats, columns)
        while batches:
            some, values = batches.pop()
            places = np.searchsorted(keys, some)
            for name in columns:
                rows[name][places] = values[name]
        return keys, rows

    def copy(self, stats: VariableStats, columns: Sequence[str]) -> tuple[Keys | None, Columns]:
        """Returns what sorted_rows does or, if they can be, matrices with key i in row i.

        For matrices the keys are None.
        """
        keys, rows = self.sorted_rows(stats, columns)
        if self.size is None or (len(keys) and not 0 <= keys[0] <= keys[-1] < self.size):
            return keys, rows
        if len(keys) == self.size:
            return None, rows
        # A matrix cannot say which keys have no row, and here that affects their training.
        if self.missing == "zeros" or stats.spec.admission or stats.spec.accessor:
            return keys, rows
        return None, self.with_absent(stats, np.arange(self.size), keys, rows)

    def with_absent(self, stats: VariableStats, wanted: Keys, keys: Keys, rows: Columns) -> Columns:
        """Returns the columns of the sorted keys `wanted`, which include those that have `rows`."""
        filled = _empty(len(wanted), stats, list(rows))
        places = np.searchsorted(wanted, keys)
        absent = np.delete(np.arange(len(wanted)), places)
        for name, column in filled.items():
            column[places] = rows[name]
            for piece in pieces(len(absent), stats):
                some = wanted[absent[piece]]
                column[absent[piece]] = (
                    self.weights_of_absent(some)
                    if name == WEIGHTS
                    else self.variable.pull(some, columns=[name])[name]
                )
        return filled
