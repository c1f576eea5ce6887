"""Handles to a store's variables."""

import json
from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsekv import _caches, _files
from sparsekv._arrays import Floats, Keys, PathLike, as_floats, as_integer, as_keys, as_number
from sparsekv._errors import ArgumentError, ArgumentTypeError, Error
from sparsekv._file_options import FileOptions
from sparsekv._native import WriteKind
from sparsekv._optimizers import Optimizer
from sparsekv._rows import WEIGHTS, Read, Write
from sparsekv._spec import Admission, Idle, Spec, encode_field
from sparsekv._store_base import StoreBase

Missing: TypeAlias = Literal["init", "zeros"]
Columns: TypeAlias = dict[str, NDArray[Any]]

_PIECE_BYTES = 16 << 20


def _column_names(columns: Sequence[str] | None) -> Sequence[str]:
    if isinstance(columns, str):
        raise ArgumentTypeError(f"columns must be a list of names, such as [{columns!r}]")
    return (WEIGHTS,) if columns is None else list(columns)


class Variable:
    """A handle to a variable. It refers to the name, so it stays valid when a load replaces it."""

    def __init__(self, store: StoreBase, name: str) -> None:
        self._store, self._name = store, name

    # Annotated as Any, since the module that defines Store imports this one.
    @property
    def store(self) -> Any:
        """The Store that has the variable."""
        return self._store

    @property
    def name(self) -> str:
        """The variable's name in its store."""
        return self._name

    @property
    def spec(self) -> Spec:
        """The variable's present definition."""
        return self._store._rows.fetch(self.name).spec

    def configure(
        self,
        *,
        optimizer: Optimizer | None = None,
        admission: Admission | EllipsisType | None = ...,
        expiry: Idle | EllipsisType | None = ...,
    ) -> None:
        """Changes the settings that are given. None turns admission or expiry off.

        If the new optimizer has the old one's class, the state and the step count are kept.
        """
        given = {
            "optimizer": ... if optimizer is None else optimizer,
            "admission": admission,
            "expiry": expiry,
        }
        changes = [(k, json.dumps(encode_field(k, v))) for k, v in given.items() if v is not ...]
        if changes:
            self._store._native.configure(self.name, changes)

    def dump(
        self,
        path: PathLike,
        *,
        format: str | None = None,
        scratch: PathLike | None = None,
        shards: int | None = None,
        names: PathLike | None = None,
    ) -> int:
        """Writes the weights to a file, and returns how many rows it wrote.

        This process writes the file, even on a client. The format follows the file's name, as for
        `sparsekv dump`, and may also be Parquet. `shards` is for format="paddle", and is 1000 by
        default. `names` is a file of the keys' texts, which are then written in place of their
        hashes. Some formats need room for a copy in `scratch`.
        """
        _caches.write_back(self._store, self.name)
        options = FileOptions(format, names=names, scratch=scratch, shards=shards)
        return _files.dump(self._store, self.name, path, options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and (other.store, other.name) == (self.store, self.name)

    def __hash__(self) -> int:
        return hash((self.store, self.name))

    def __repr__(self) -> str:
        try:
            spec = self._store._rows.describe(self.name).spec
        except Error:
            return f"{type(self).__name__}({self.name!r}, unavailable)"
        size = f"dim={spec.dim}" if spec.shape is None else f"shape={spec.shape}"
        return f"{type(self).__name__}({self.name!r}, {size}, optimizer={spec.optimizer})"

    def _pull(self, keys: Keys | None, columns: Sequence[str] | None, missing: str) -> Any:
        [rows] = self._store._rows.read([Read(self.name, keys, _column_names(columns), missing)])
        return rows[WEIGHTS] if columns is None else rows

    def _write(
        self, kind: WriteKind, keys: Keys | None, values: Any, lr: float | None = None
    ) -> None:
        columns = values if isinstance(values, Mapping) else {WEIGHTS: values}
        self._store._rows.write([Write(kind, self.name, keys, columns, lr)])


class SparseVariable(Variable):
    """Rows of weights, addressed by 64-bit keys.

    Keys are integers of any shape, and may repeat. Values have that shape plus (dim,).
    """

    @property
    def dim(self) -> int:
        """How many weights a row has."""
        return self.spec.dim

    @overload
    def pull(self, keys: ArrayLike, *, missing: Missing = ..., columns: None = ...) -> Floats: ...
    @overload
    def pull(
        self, keys: ArrayLike, *, missing: Missing = ..., columns: Sequence[str]
    ) -> Columns: ...
    def pull(
        self, keys: ArrayLike, *, missing: Missing = "init", columns: Sequence[str] | None = None
    ) -> Any:
        """Returns the keys' weights, or a dict of the `columns` asked for. It creates no row.

        An unknown key reads as its first value, or with missing="zeros" as zeros.
        """
        return self._pull(as_keys(keys), columns, missing)

    def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        count: ArrayLike | None = None,
        show: ArrayLike | None = None,
        click: ArrayLike | None = None,
    ) -> None:
        """Takes one optimizer step, summing the gradients of repeated keys.

        `lr` replaces the optimizer's rate for this step. `count` is how many occurrences each key
        stands for. With the click-through accessor, each occurrence is a show without a click
        unless `show` and `click` say otherwise. These three tallies may lack the keys' last axes,
        and are then repeated along them.
        """
        tallies = {"count": count, "show": show, "click": click}
        columns = {WEIGHTS: grads} | {k: v for k, v in tallies.items() if v is not None}
        self._write(WriteKind.push, as_keys(keys), columns, lr)

    def shrink(
        self, *, now: int | None = None, min_norm: float = 0.0, allow_jump: bool = False
    ) -> int:
        """Advances the clock by one or to `now`, drops expired rows, and returns how many.

        It also drops the rows whose weights have a norm below `min_norm`. Training may go on.

        The first `now` only sets the clock. A later `now` is refused if it exceeds 1,000 times both
        the clock and the expiry's periods, since it is most likely in another unit. `allow_jump`
        accepts it.
        """
        clock = None if now is None else as_integer(now, "now", 0, 2**61)
        norm = as_number(min_norm, "min_norm")
        return self._store._native.shrink(self.name, clock, norm, bool(allow_jump))

    def add(self, keys: ArrayLike, deltas: ArrayLike) -> None:
        """Adds to the weights, bypassing the optimizer."""
        self._write(WriteKind.add, as_keys(keys), deltas)

    def assign(self, keys: ArrayLike, rows: ArrayLike | Mapping[str, ArrayLike]) -> None:
        """Sets the weights, or a dict of columns. Setting weights resets the state not given."""
        self._write(WriteKind.assign, as_keys(keys), rows)

    def erase(self, keys: ArrayLike) -> None:
        """Removes the keys' rows, where they have any."""
        self._write(WriteKind.erase, as_keys(keys), {})

    def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Returns which of the keys have rows."""
        array = as_keys(keys)
        found = np.empty(array.shape, np.uint8)
        self._store._native.read([(self.name, array, [], False, found)])
        return found.view(np.bool_)

    def prefetch(self, keys: ArrayLike) -> None:
        """Starts to bring the keys' rows in from disk, and returns without waiting for them."""
        self._store._native.prefetch(self.name, as_keys(keys))

    @overload
    def scan(self, *, columns: None = ...) -> Iterator[tuple[Keys, Floats]]: ...
    @overload
    def scan(self, *, columns: Sequence[str]) -> Iterator[tuple[Keys, Columns]]: ...
    def scan(self, *, columns: Sequence[str] | None = None) -> Iterator[tuple[Keys, Any]]:
        """Yields batches of keys with their weights, or with a dict of the `columns` asked for.

        Writes may go on meanwhile. Each key that is present throughout appears once.
        """
        for keys, rows in self._store._rows.scan(self.name, _column_names(columns)):
            yield keys, rows[WEIGHTS] if columns is None else rows

    def __len__(self) -> int:
        return self._store._rows.fetch(self.name).rows

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: int) -> bool:
        return bool(self.contains(key))


class DenseVariable(Variable):
    """A float32 array that is pulled and pushed whole."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.spec.shape or ()

    @overload
    def pull(self, *, columns: None = ...) -> Floats: ...
    @overload
    def pull(self, *, columns: Sequence[str]) -> Columns: ...
    def pull(self, *, columns: Sequence[str] | None = None) -> Any:
        """Returns the array, or a dict of the `columns` asked for."""
        # Refresh the cached spec. If another client has replaced the variable, the new shape may
        # have the same blocks as the old, so the store would not refuse a stale read.
        self._store._rows.fetch(self.name)
        return self._pull(None, columns, "init")

    def push(self, grad: ArrayLike, *, lr: float | None = None) -> None:
        """Takes one optimizer step. `lr` replaces the optimizer's rate for it."""
        self._write(WriteKind.push, None, grad, lr)

    def add(self, delta: ArrayLike) -> None:
        """Adds to the array, bypassing the optimizer."""
        self._write(WriteKind.add, None, delta)

    def assign(self, value: ArrayLike | Mapping[str, ArrayLike]) -> None:
        """Sets the array, or a dict of columns. Setting the array resets the state not given."""
        self._write(WriteKind.assign, None, value)


def assign_matrix(variable: SparseVariable, matrix: Any, keys: ArrayLike | None = None) -> None:
    """Assigns a matrix's rows, in pieces that each fit a request. The keys default to 0, 1, 2..."""
    rows = as_floats(matrix, "the matrix")
    if rows.ndim != 2:
        raise ArgumentError(f"the matrix must have two axes, and has the shape {rows.shape}")
    all_keys = np.arange(len(rows)) if keys is None else as_keys(keys)
    if all_keys.shape != rows.shape[:1]:
        raise ArgumentError(f"got keys of shape {all_keys.shape} for {len(rows)} rows")
    # A bad row in a later piece must not leave the earlier ones assigned.
    if rows.size and not np.isfinite([rows.min(), rows.max()]).all():
        raise ArgumentError(f'variable "{variable.name}": the matrix has a NaN or an infinity')
    step = _PIECE_BYTES // (8 + 4 * rows.shape[1]) + 1
    for start in range(0, len(rows), step):
        variable.assign(all_keys[start : start + step], rows[start : start + step])
