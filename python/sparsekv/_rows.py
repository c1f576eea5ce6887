"""Reads and writes of rows, for any number of variables in one round trip."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparsekv import _native
from sparsekv._arrays import Floats, Keys, as_name, as_number, as_numbers, as_tally, choose
from sparsekv._errors import ArgumentError, UnknownVariableError
from sparsekv._results import VariableStats, decode_stats

WEIGHTS = "weights"
TALLIES = ("count", "show", "click")
_TYPES: dict[str, type] = dict.fromkeys(TALLIES, np.float64)
_TYPES.update(age=np.int64, extended=np.int64)

_T = TypeVar("_T")


class Read(NamedTuple):
    name: str
    keys: Keys | None  # None for a dense variable.
    columns: Sequence[str] = (WEIGHTS,)
    missing: str = "init"


class Write(NamedTuple):
    kind: _native.WriteKind
    name: str
    keys: Keys | None  # None for a dense variable.
    columns: Mapping[str, Any]
    lr: float | None = None


def reads_zeros(missing: str) -> bool:
    return choose(missing, "missing", {"init": False, "zeros": True})


def type_of(column: str) -> Any:
    return _TYPES.get(column, np.float32)


def width_of(variable: VariableStats, column: str) -> int:
    return choose(column, f'variable "{variable.name}": a column', variable.columns)


def _keys_for(variable: VariableStats, keys: Keys | None) -> Keys:
    shape = variable.spec.shape
    if shape is None and keys is not None:
        return keys
    if shape is None or keys is not None:
        kind = "sparse, so it needs keys" if shape is None else "dense, so it takes no keys"
        raise ArgumentError(f'variable "{variable.name}" is {kind}')
    blocks = -(-int(np.prod(shape)) // variable.spec.dim)
    return np.arange(blocks, dtype=np.int64) + _native.first_block_key(variable.name)


def _rows_for(variable: VariableStats, keys: Keys, column: str, given: Any) -> NDArray[Any]:
    if column in TALLIES:
        return as_tally(given, f'variable "{variable.name}": {column}', keys.shape)
    values = as_numbers(given, f'variable "{variable.name}": the values', type_of(column))
    width = width_of(variable, column)
    dense = variable.spec.shape
    shape = (*keys.shape, width) if dense is None else dense
    # Flat keys' rows are as good, and a width of 1 needs no axis.
    also = [(keys.size, width), *[keys.shape] * (width == 1)] if dense is None else []
    if values.shape != shape and values.shape not in also and (values.size or keys.size):
        raise ArgumentError(
            f'variable "{variable.name}": got values of shape {values.shape}, and need {shape}'
        )
    padding = keys.size * width - values.size
    return np.pad(values.ravel(), (0, padding)) if padding else values


class Rows:
    """Remembers variables' specs, so that a call needs no round trip to size its arrays."""

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        self._known: dict[str, VariableStats] = {}

    def fetch(self, name: str) -> VariableStats:
        """Asks the store."""
        variable = decode_stats(self._native.stats(as_name(name))).variables[name]
        self._known[name] = variable
        return variable

    def describe(self, name: str) -> VariableStats:
        """May be out of date."""
        return self._known.get(name) or self.fetch(name)

    def forget(self) -> None:
        self._known = {}

    def read(self, reads: Sequence[Read]) -> list[dict[str, Floats]]:
        """Returns each read's columns."""
        return self._with_present_specs(reads, lambda: self._read(reads))

    def write(self, writes: Sequence[Write]) -> None:
        self._with_present_specs(writes, lambda: self._write(writes))

    def _with_present_specs(self, ops: Sequence[Read | Write], call: Callable[[], _T]) -> _T:
        """A refusal may mean that someone else has replaced a variable since we asked."""
        try:
            return call()
        except UnknownVariableError:
            self.forget()
            raise
        except ArgumentError:
            used = [self._known[op.name] for op in ops if op.name in self._known]
            if all(self._same_layout(old, self.fetch(old.name)) for old in used):
                raise
        return call()

    @staticmethod
    def _same_layout(old: VariableStats, new: VariableStats) -> bool:
        return old.columns == new.columns and old.spec.shape == new.spec.shape

    def _read(self, reads: Sequence[Read]) -> list[dict[str, Floats]]:
        ops: list[_native.ReadOp] = []
        results = []
        for name, given_keys, columns, missing in reads:
            variable = self.describe(name)
            keys = _keys_for(variable, given_keys)
            rows = {c: np.empty((*keys.shape, width_of(variable, c)), type_of(c)) for c in columns}
            ops.append((name, keys, list(rows.items()), reads_zeros(missing), None))
            if (shape := variable.spec.shape) is not None:
                size = int(np.prod(shape))
                rows = {c: blocks.ravel()[:size].reshape(shape) for c, blocks in rows.items()}
            results.append(rows)
        self._native.read(ops)
        return results

    def _write(self, writes: Sequence[Write]) -> None:
        ops: list[_native.WriteOp] = []
        for kind, name, given_keys, columns, lr in writes:
            variable = self.describe(name)
            keys = _keys_for(variable, given_keys)
            rows = [(c, _rows_for(variable, keys, c, given)) for c, given in columns.items()]
            ops.append((kind, name, keys, rows, None if lr is None else as_number(lr, "lr")))
        self._native.write(ops)
