"""The methods that every kind of store has."""

from __future__ import annotations

import atexit
import itertools
import json
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, Self, overload

from numpy.typing import ArrayLike

from sparsekv import _caches, _files, _logging, _native
from sparsekv._arrays import (
    Floats,
    PathLike,
    as_bytes,
    as_floats,
    as_keys,
    as_name,
    as_number,
    as_save_path,
    choose,
)
from sparsekv._errors import ArgumentError, ArgumentTypeError, UnknownVariableError
from sparsekv._file_options import FileOptions, KeyKind
from sparsekv._optimizers import Adagrad, Optimizer
from sparsekv._plans import Lookup, Plan
from sparsekv._results import SaveResult, StoreStats, decode_stats
from sparsekv._rows import WEIGHTS, Read, Write
from sparsekv._spec import (
    Admission,
    ClickThrough,
    DType,
    Idle,
    Initializer,
    Spec,
    Uniform,
    encode_field,
    encode_spec,
)
from sparsekv._store_base import StoreBase
from sparsekv._variables import DenseVariable, Missing, SparseVariable

DEFAULT_OPTIMIZER = Adagrad()
_DEFAULT_INITIALIZER = Uniform()

_serial_numbers = itertools.count()
_stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()


@atexit.register
def _close_all() -> None:
    """Closes every store at exit, newest first, since a store may wrap an older one."""
    with ExitStack() as stack:
        for store in list(_stores.values()):
            stack.callback(store._close_at_exit)


def _finish(save: _native.Save, show_progress: bool) -> SaveResult:
    rows, size, fallbacks, partial = save.finish(show_progress)
    return SaveResult(
        rows_written=rows, bytes_written=size, fallbacks=fallbacks, partial_writes=partial
    )


def _check_by_name(given: object, what: str) -> None:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"{what} must be a dict by variable, not a {type(given).__name__}")


def _finish_in_background(
    store: Store, save: _native.Save, directory: PathLike
) -> Future[SaveResult]:
    future: Future[SaveResult] = Future()
    future.set_running_or_notify_cancel()

    # The thread holds the store, so that it is not collected and closed during the save.
    def finish(_kept_open: Store) -> None:
        try:
            future.set_result(_finish(save, False))
        except Exception as error:
            # The caller may never look at the future.
            _logging.logger.error("the save to %s failed: %s", os.fsdecode(directory), error)
            future.set_exception(error)

    threading.Thread(target=finish, args=[store], name="sparsekv-save").start()
    return future


class Store(StoreBase):
    """Named variables, in this process (LargeScaleKV) or on servers (connect).

    Every method is thread-safe and releases the GIL. Bad input raises and changes nothing. A store
    closes at the end of a `with` block, when it is collected, and when the program exits.
    """

    def __init__(self, native: _native.Store) -> None:
        super().__init__(native)
        _stores[next(_serial_numbers)] = self

    def create_sparse(
        self,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer = DEFAULT_OPTIMIZER,
        initializer: Initializer = _DEFAULT_INITIALIZER,
        seed: int = 0,
        dtype: DType = "float32",
        admission: Admission | None = None,
        expiry: Idle | None = None,
        accessor: ClickThrough | None = None,
    ) -> SparseVariable:
        """Creates a table of `dim` weights a row, or returns the one with this name and spec.

        `dtype` is how the weights are stored. Calls take and give float32 whatever it is.
        """
        spec = encode_spec(
            Spec(
                dim=dim,
                optimizer=optimizer,
                initializer=initializer,
                seed=seed,
                dtype=dtype,
                admission=admission,
                expiry=expiry,
                accessor=accessor,
            )
        )
        self._native.create_sparse(as_name(name), json.dumps(spec))
        return SparseVariable(self, name)

    def create_dense(
        self, name: str, value: ArrayLike, *, optimizer: Optimizer = DEFAULT_OPTIMIZER
    ) -> DenseVariable:
        """Creates a dense variable.

        If one exists with this name, shape and optimizer, it is returned and keeps its value.
        """
        array = as_floats(value, "the first value")
        rule = json.dumps(encode_field("optimizer", optimizer))
        self._native.create_dense(as_name(name), array.shape, array, rule)
        return DenseVariable(self, name)

    def variables(self) -> list[str]:
        """Returns the variables' names, sorted."""
        return list(self.stats().variables)

    def drop(self, name: str) -> None:
        """Deletes a variable."""
        with self._replacing(as_name(name)):
            self._native.drop(name)

    def size(self, name: str) -> int:
        """Returns how many rows a variable holds, in memory or on disk."""
        return self._rows.fetch(name).rows

    def stats(self) -> StoreStats:
        """Returns every variable's spec and counts, and the store's sizes."""
        return decode_stats(self._native.stats(None))

    def pull(
        self, keys: Mapping[str, ArrayLike | None], *, missing: Missing = "init"
    ) -> dict[str, Floats]:
        """Pulls from many variables in one round trip. A dense variable's keys are None."""
        _check_by_name(keys, "keys")
        reads = [
            Read(name, None if some is None else as_keys(some), missing=missing)
            for name, some in keys.items()
        ]
        return {
            name: rows[WEIGHTS] for name, rows in zip(keys, self._rows.read(reads), strict=True)
        }

    def push(
        self, grads: Mapping[str, Any], *, lr: float | Mapping[str, float | None] | None = None
    ) -> None:
        """Pushes to many variables in one write, which is all or nothing on each server.

        A sparse variable takes the tuple (keys, grads), and a dense one its gradient. In place of
        grads, a dict may hold "weights" and any of "count", "show" and "click". `lr` is one rate
        for all, or rates by name.
        """
        _check_by_name(grads, "grads")
        rates = lr if isinstance(lr, Mapping) else dict.fromkeys(grads, lr)
        if strays := rates.keys() - grads.keys():
            raise ArgumentError(f"lr names {strays.pop()!r}, and grads only {list(grads)}")
        writes = []
        for name, given in grads.items():
            keys, values = None, given
            if self._rows.describe(name).spec.shape is None:
                if not isinstance(given, tuple | list) or len(given) != 2:
                    raise ArgumentError(f'variable "{name}" is sparse, so it takes (keys, grads)')
                keys, values = as_keys(given[0]), given[1]
            columns = values if isinstance(values, Mapping) else {WEIGHTS: values}
            columns = dict(sorted(columns.items(), key=lambda column: column[0] != WEIGHTS))
            writes.append(Write(_native.WriteKind.push, name, keys, columns, rates.get(name)))
        self._rows.write(writes)

    def plan(self, lookups: Sequence[Lookup], *, missing: Missing = "init") -> Plan:
        """Pulls and pools all of a training step's lookups in one round trip.

        The result has their `outputs`, and its `push` takes those outputs' gradients. That gives
        the same bits as `pull` and `push`, in less time: repeated keys are merged once, and no row
        is looked up twice.
        """
        return Plan(self._rows, lookups, missing)

    def save(
        self,
        name: str,
        directory: PathLike,
        *,
        incremental: bool = False,
        weights_only: bool = False,
        min_score: float | None = None,
        dtype: DType | None = None,
    ) -> SaveResult:
        """Saves one variable, and keeps the others that the directory has. See save_all."""
        save = self._start_save(
            as_name(name), directory, incremental, None, weights_only, min_score, dtype
        )
        return _finish(save, True)

    @overload
    def save_all(
        self,
        directory: PathLike,
        *,
        incremental: bool = ...,
        attachment: bytes | None = ...,
        weights_only: bool = ...,
        min_score: float | None = ...,
        dtype: DType | None = ...,
        wait: Literal[True] = ...,
    ) -> SaveResult: ...
    @overload
    def save_all(
        self,
        directory: PathLike,
        *,
        incremental: bool = ...,
        attachment: bytes | None = ...,
        weights_only: bool = ...,
        min_score: float | None = ...,
        dtype: DType | None = ...,
        wait: Literal[False],
    ) -> Future[SaveResult]: ...
    def save_all(
        self,
        directory: PathLike,
        *,
        incremental: bool = False,
        attachment: bytes | None = None,
        weights_only: bool = False,
        min_score: float | None = None,
        dtype: DType | None = None,
        wait: bool = True,
    ) -> SaveResult | Future[SaveResult]:
        """Saves every variable, whole or not at all, while training goes on.

        An incremental save writes only what changed since the directory's last save. `attachment`
        is committed with the rows. The directory may be an s3:// URL. On a client, any other is a
        path on the servers. A save with no rows does not replace one that has some.

        With wait=False it returns a future as soon as every server has made its cut, the instant
        that the save shows. A later failure is set on the future, and also logged.

        `weights_only` makes an export for serving. With `min_score`, the export leaves out the
        click-through rows that score less. `dtype`, such as "int8", is the type of its sparse
        variables' weights.
        """
        data = None if attachment is None else as_bytes(attachment, "an attachment")
        save = self._start_save(None, directory, incremental, data, weights_only, min_score, dtype)
        return _finish(save, True) if wait else _finish_in_background(self, save, directory)

    def _start_save(
        self,
        name: str | None,
        directory: PathLike,
        incremental: bool,
        attachment: bytes | None,
        weights_only: bool,
        min_score: float | None,
        dtype: DType | None,
    ) -> _native.Save:
        score = None if min_score is None else as_number(min_score, "min_score")
        chosen = None if dtype is None else choose(dtype, "dtype", _native.DType.__members__)
        path = as_save_path(directory)
        _caches.write_back(self, name)
        return self._native.start_save(
            name, path, bool(incremental), attachment, bool(weights_only), score, chosen
        )

    def load(
        self,
        name: str,
        directory: PathLike,
        *,
        source: str | None = None,
        weights_only: bool = False,
    ) -> None:
        """Creates or replaces a variable from a save, optimizer state included.

        `source` names the saved variable if it differs. `weights_only` keeps the present spec, and
        starts the optimizer afresh. A load that fails leaves the old variable.
        """
        saved = as_name(name if source is None else source)
        self._load(as_name(name), directory, saved, weights_only)

    def _load(
        self, name: str | None, directory: PathLike, source: str, weights_only: bool
    ) -> bytes | None:
        path = as_save_path(directory)
        with self._replacing(name):
            return self._native.load(name, path, source, bool(weights_only))

    def load_file(
        self,
        name: str,
        path: PathLike,
        *,
        format: str | None = None,
        keys: KeyKind | None = None,
        key_column: str | int | None = None,
        names: PathLike | None = None,
        source: str | None = None,
        keep_first: bool = False,
        shards: int | None = None,
        scratch: PathLike | None = None,
    ) -> Any:
        """Replaces a variable's rows with a file's, or changes nothing, and returns the variable.

        This process reads the file, even on a client. The options are those of `sparsekv load`, and
        the file may also be Parquet or from torch.save. The logger "sparsekv" is told how the file
        was read. A variable that exists keeps its spec. `scratch` needs room for the rows.
        """
        options = FileOptions(format, keys, key_column, source, keep_first, names, scratch, shards)
        with self._replacing(as_name(name)):
            _files.load(self, name, path, options)
        return self[name]

    def load_all(self, directory: PathLike, *, weights_only: bool = False) -> bytes | None:
        """Loads every variable of a save, all or nothing, and returns its attachment."""
        return self._load(None, directory, "", weights_only)

    def delete_save(self, directory: PathLike) -> None:
        """Deletes a save's files, and then its directory if nothing else is in it.

        On a client, the directory is a path on the servers.
        """
        self._native.delete_save(as_save_path(directory))

    @property
    def save_id(self) -> int | None:
        """Tells apart the saves that a read-only store or a client of followers shows.

        If it is the same before and after a pull, the pull saw that save. It is None for any other
        store, and until there is a save.
        """
        return self._native.shown(False)[0] or None

    @property
    def attachment(self) -> bytes | None:
        """The attachment of the save that pulls now see, or None. Each use fetches it anew."""
        return self._native.shown(True)[1]

    def accept_loss(self) -> None:
        """Lets every client go on after a server has lost rows, which then read as untrained.

        Until this or `load_all`, calls raise DataLossError. It does no harm if nothing was lost.
        """
        with self._replacing(None):
            self._native.accept_loss()

    def _replacing(self, name: str | None) -> AbstractContextManager[None]:
        """Wrap a load or a drop of one variable, or of all, in this."""
        self._note_replaced(name)
        return _caches.replacing(self, name)

    def _note_replaced(self, name: str | None) -> None:
        for each in list(self._rows.changes) if name is None else [name]:
            self._rows.changes[each] += 1

    def close(self) -> None:
        """Waits for the calls and saves in progress. Later calls raise."""
        # These run from the last to the first, and each runs even if one before it fails.
        with ExitStack() as stack:
            stack.callback(_logging.drain)
            stack.callback(self._native.close)
            stack.callback(_caches.write_back, self)

    def _close_at_exit(self) -> None:
        if self._ends_with_process:
            _caches.write_back(self)
        else:
            self.close()

    def __getitem__(self, name: str) -> Any:
        """Returns a SparseVariable or a DenseVariable."""
        dense = self._rows.fetch(name).spec.shape is not None
        return DenseVariable(self, name) if dense else SparseVariable(self, name)

    def __contains__(self, name: str) -> bool:
        try:
            self._rows.fetch(name)
        except (UnknownVariableError, ArgumentError):
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a handle to a variable refers to the same store."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled; other processes need a client, from"
            " sparsekv.connect"
        )
