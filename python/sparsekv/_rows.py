"""Reads and writes of rows, for any number of variables in one round trip."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparsekv import _native
from sparsekv._arrays import Floats, Keys, as_name, as_number, as_numbers, as_tally, choose
from sparsekv._errors import ArgumentError
from sparsekv._results import VariableStats, decode_stats
from sparsekv._spec import Spec, decode_spec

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


class PlannedWrite(NamedTuple):
    """A push whose gradients a plan has summed."""

    name: str
    push: _native.PlannedPush
    lr: float | None


class Batch(NamedTuple):
    """Some of a variable's new rows. The columns that it lacks start afresh."""

    keys: Keys | None  # None for a dense variable.
    columns: Mapping[str, Any]
    waiting: bool = False  # The keys only wait for admission.


class Counters(NamedTuple):
    """What a variable keeps besides its spec and its rows. See VariableStats in operations.h."""

    steps: int
    rounded_writes: int
    clock: int
    clock_is_set: bool
    stored_seed: int


class Schema(NamedTuple):
    """What a call needs to know of a variable to size its arrays."""

    name: str
    spec: Spec
    columns: Mapping[str, int]  # The width of each column.
    block_keys: Keys | None  # The keys of a dense variable's rows. None if sparse.


# The spec's text is part of the argument, so a remembered result is never out of date.
@functools.lru_cache(maxsize=4096)
def _decode_schema(name: str, text: str) -> Schema:
    spec = decode_spec(text)
    keys = None if spec.shape is None else _native.block_keys(name, spec.shape)
    return Schema(name, spec, _native.column_widths(text), keys)


_READS_ZEROS = {"init": False, "zeros": True}


def reads_zeros(missing: str) -> bool:
    return choose(missing, "missing", _READS_ZEROS)


def type_of(column: str) -> Any:
    return _TYPES.get(column, np.float32)


def _as_rate(lr: Any) -> float | None:
    return None if lr is None else as_number(lr, "lr")


def _width_of(variable: Schema | VariableStats, column: str) -> int:
    return choose(column, f'variable "{variable.name}": a column', variable.columns)


def _keys_for(variable: Schema, keys: Keys | None) -> Keys:
    if variable.block_keys is None and keys is not None:
        return keys
    if variable.block_keys is not None and keys is None:
        return variable.block_keys
    kind = "sparse, so it needs keys" if keys is None else "dense, so it takes no keys"
    raise ArgumentError(f'variable "{variable.name}" is {kind}')


def _rows_for(variable: Schema, keys: Keys, column: str, given: Any) -> NDArray[Any]:
    if column in TALLIES:
        return as_tally(given, f'variable "{variable.name}": {column}', keys.shape)
    values = as_numbers(given, f'variable "{variable.name}": the values', type_of(column))
    width = _width_of(variable, column)
    dense = variable.spec.shape
    shape = (*keys.shape, width) if dense is None else dense
    # Also accept one row for each flattened key, and no last axis if the width is 1.
    other_shapes = [(keys.size, width), *[keys.shape] * (width == 1)] if dense is None else []
    if values.shape != shape and values.shape not in other_shapes and (values.size or keys.size):
        raise ArgumentError(
            f'variable "{variable.name}": got values of shape {values.shape}, and need {shape}'
        )
    # A dense array's last block is padded with zeros.
    padding = keys.size * width - values.size
    return np.pad(values.ravel(), (0, padding)) if padding else values


class Rows:
    """Checks and shapes the arrays of a store's reads and writes."""

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        # For each variable, a number that grows whenever a call on this object changes its rows.
        self.changes: defaultdict[str, int] = defaultdict(int)

    def fetch(self, name: str) -> VariableStats:
        """Asks the store for a variable's statistics, which also refreshes the cached spec."""
        return decode_stats(self._native.stats(as_name(name))).variables[name]

    def describe(self, name: str) -> Schema:
        """Returns the cached schema, which is stale if another client has replaced the variable."""
        return _decode_schema(name, self._native.known_spec(as_name(name)))

    def read(self, reads: Sequence[Read]) -> list[dict[str, Floats]]:
        """Returns each read's columns."""
        names = [read.name for read in reads]
        return self.call_with_schemas(names, lambda schemas: self._read(reads, schemas))

    def pull_planned(
        self, variables: "Sequence[_native.VariableLookups]", will_push: bool
    ) -> list[_native.VariablePlan]:
        """Fills the lookups' outputs, and returns a plan for each variable."""
        return self._native.pull_planned(variables, will_push)

    def write(
        self, writes: Sequence[Write | PlannedWrite], once_as: tuple[int, int] | None = None
    ) -> None:
        """With `once_as`, a writer and a sequence number, the call is safe to repeat."""
        plain, planned = [], []
        for write in writes:
            self.changes[write.name] += 1
            if isinstance(write, Write):
                plain.append(write)
            else:
                planned.append((write.push, _as_rate(write.lr)))
        self.call_with_schemas(
            [write.name for write in plain],
            lambda schemas: self._native.write(self._write_ops(plain, schemas), planned, once_as),
        )

    def counters(self, name: str) -> Counters:
        return Counters(*self._native.counters(as_name(name)))

    def replace(self, name: str, counters: Counters, batches: Iterable[Batch]) -> None:
        """Replaces all of a variable's rows and its counters, or changes nothing.

        No key may come twice. The batches may read the old rows while they are taken. The new rows
        pass through the system's temporary directory.
        """
        self.fetch(name)
        variable = self.describe(name)

        def shaped(batch: Batch) -> "_native.Batch":
            keys = _keys_for(variable, batch.keys)
            columns = [(c, _rows_for(variable, keys, c, v)) for c, v in batch.columns.items()]
            return keys, columns, batch.waiting

        self._native.replace_rows(name, counters, map(shaped, batches))

    def scan(
        self, name: str, columns: Sequence[str], waiting_keys: bool = False
    ) -> Iterator[tuple[Keys, dict[str, NDArray[Any]]]]:
        """Yields batches of a variable's keys, each with the arrays of these columns."""
        variable = self.fetch(name)
        for column in columns:
            _width_of(variable, column)  # Refuses an unknown column.
        cursor: int | None = 0
        while cursor is not None:
            keys, arrays, cursor = self._native.scan(name, columns, cursor, waiting_keys)
            if keys.size:
                named = zip(columns, arrays, strict=True)
                yield keys, {c: data.view(type_of(c)).reshape(keys.size, -1) for c, data in named}

    def call_with_schemas(self, names: Sequence[str], call: Callable[[Sequence[Schema]], _T]) -> _T:
        """Runs `call` on the cached schemas of these variables.

        An ArgumentError may mean that another client has replaced a variable. So if a schema turns
        out to have changed, the call is tried once more.
        """
        schemas = [self.describe(name) for name in names]
        try:
            return call(schemas)
        except ArgumentError:
            if all(self._same_layout(old, self.fetch(old.name)) for old in schemas):
                raise
        return call([self.describe(name) for name in names])

    @staticmethod
    def _same_layout(old: Schema, new: VariableStats) -> bool:
        return old.columns == new.columns and old.spec.shape == new.spec.shape

    def _read(self, reads: Sequence[Read], schemas: Sequence[Schema]) -> list[dict[str, Floats]]:
        ops: list[_native.ReadOp] = []
        results = []
        for (name, given_keys, columns, missing), variable in zip(reads, schemas, strict=True):
            keys = _keys_for(variable, given_keys)
            rows = {c: np.empty((*keys.shape, _width_of(variable, c)), type_of(c)) for c in columns}
            ops.append((name, keys, list(rows.items()), reads_zeros(missing), None))
            if (shape := variable.spec.shape) is not None:
                size = int(np.prod(shape))
                rows = {c: blocks.ravel()[:size].reshape(shape) for c, blocks in rows.items()}
            results.append(rows)
        self._native.read(ops)
        return results

    @staticmethod
    def _write_ops(writes: Sequence[Write], schemas: Sequence[Schema]) -> "list[_native.WriteOp]":
        ops: list[_native.WriteOp] = []
        for (kind, name, given_keys, columns, lr), variable in zip(writes, schemas, strict=True):
            keys = _keys_for(variable, given_keys)
            rows = [(c, _rows_for(variable, keys, c, given)) for c, given in columns.items()]
            ops.append((kind, name, keys, rows, _as_rate(lr)))
        return ops
