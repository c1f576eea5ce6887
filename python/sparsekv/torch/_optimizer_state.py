"""A variable's entry in an optimizer's state_dict: its step count, and its columns of state.

The columns have PyTorch's names, such as "exp_avg". They have the parameter's shape or, if the
entry has "keys", one row for each of those.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from sparsekv import _native
from sparsekv._arrays import Keys, as_keys, as_numbers
from sparsekv._errors import ArgumentError
from sparsekv._results import VariableStats
from sparsekv._rows import TALLIES, WEIGHTS, Batch, type_of
from sparsekv._spec import MinCount, Spec, encode_spec
from sparsekv._variables import Columns, DenseVariable, Variable
from sparsekv.torch._entries import Copies, limit_bytes
from sparsekv.torch._model_state import EXTENDED, check_keys, has_embedding, state_columns
from sparsekv.torch._table_view import TableView, pieces, row_bytes

Trained: TypeAlias = TableView | DenseVariable

_WAITING = "waiting_"  # Starts the names of the entries for keys that wait for admission.
_COUNTERS = (*TALLIES, "age")


def variable_in(trained: Trained) -> Variable:
    return trained.variable if isinstance(trained, TableView) else trained


def _stats_of(trained: Trained) -> VariableStats:
    if isinstance(trained, TableView):
        return trained.stats()
    return trained._store._rows.fetch(trained.name)


def optimizer_entry(trained: Trained, copies: Copies, bytes_used: int) -> dict[str, torch.Tensor]:
    """`bytes_used` is how much the same call of state_dict has copied from other variables."""
    variable, stats = variable_in(trained), _stats_of(trained)
    names = state_columns(stats)
    arrays: Columns = {}
    if isinstance(trained, DenseVariable):
        pulled = trained.pull(columns=names) if names else {}
        arrays = {name: column.copy() for name, column in pulled.items()}
    else:
        size = trained.copy_bytes(stats, names) if names else 0
        size += stats.waiting_keys * (8 + row_bytes(stats, names))
        # Loading an entry rewrites the weights too, so they must also be within the limit.
        if max(bytes_used + size, trained.copy_bytes(stats, [WEIGHTS])) > limit_bytes():
            return {"step": copies.reference(variable, ())}
        if names:
            keys, arrays = trained.copy(stats, names)
            arrays |= {} if keys is None else {"keys": keys}
        if isinstance(stats.spec.admission, MinCount):
            counted = [name for name in names if name in _COUNTERS]
            keys, waiting = trained.sorted_rows(stats, counted, waiting_keys=True)
            arrays |= {_WAITING + name: array for name, array in (waiting | {"keys": keys}).items()}
    steps, *others, _ = variable._store._rows.counters(variable.name)
    arrays |= {"step": np.array(steps, np.float64), "counters": np.array(others, np.int64)}
    return {name: copies.entry(variable, array) for name, array in arrays.items()}


def _columns_of(entry: Mapping[str, Any], names: list[str], prefix: str = "") -> Columns:
    given = {name: entry.get(prefix + name) for name in names}
    return {
        # PyTorch's SGD keeps a sparse buffer for sparse gradients.
        name: as_numbers(value.to_dense(), prefix + name, type_of(name))
        for name, value in given.items()
        if value is not None
    }


def check_entry_fits(name: str, spec: Spec, entry: Mapping[str, Any]) -> None:
    """Raises unless the entry has the columns of state that a variable with this spec keeps."""
    optional = {WEIGHTS, "step", "counters", "keys", *_COUNTERS, EXTENDED}
    given = {k for k, v in entry.items() if v is not None and not k.startswith(_WAITING)} - optional
    needed = _native.column_widths(json.dumps(encode_spec(spec))).keys() - optional
    if given != needed:
        raise ArgumentError(
            f'variable "{name}": its {type(spec.optimizer).__name__} keeps {sorted(needed)}, and'
            f" the state has {sorted(given)}"
        )


def load_optimizer_entry(trained: Trained, entry: Mapping[str, Any]) -> None:
    """Replaces the variable's optimizer state, and keeps its weights.

    The entry may also be from one of PyTorch's own optimizers. An empty one resets the state.
    """
    variable, stats = variable_in(trained), _stats_of(trained)
    if not entry and not stats.steps:
        return
    names = state_columns(stats)
    columns = _columns_of(entry, names)
    rows = variable._store._rows
    # PyTorch's SGD counts no steps. It tells the first by the lack of a momentum buffer.
    counters = rows.counters(stats.name)._replace(steps=int(entry.get("step", bool(columns))))
    if "counters" in entry:
        writes, clock, clock_is_set = as_keys(entry["counters"]).tolist()
        counters = counters._replace(
            rounded_writes=writes, clock=clock, clock_is_set=bool(clock_is_set)
        )
    if min(counters) < 0 or counters.clock > 2**61:
        raise ArgumentError(f'variable "{stats.name}": the state has impossible counts')
    if not names and counters == rows.counters(stats.name):
        return
    if isinstance(trained, DenseVariable):
        batches = iter([Batch(None, {WEIGHTS: trained.pull(), **columns})])
    else:
        batches = _table_batches(trained, stats, entry, columns)
    with variable.store._replacing(stats.name):
        rows.replace(stats.name, counters, batches)


def _table_batches(
    view: TableView, stats: VariableStats, entry: Mapping[str, Any], columns: Columns
) -> Iterator[Batch]:
    """Yields the table's present weights, with the entry's columns for the keys that it has."""
    variable, what = view.variable, f'variable "{stats.name}": the state\'s keys'
    keys: Keys = np.arange(len(next(iter(columns.values()), [])))
    if "keys" in entry:
        keys = check_keys(entry["keys"], what)
    for name, column in columns.items():
        if column.shape != (shape := (len(keys), stats.columns[name])):
            raise ArgumentError(
                f'variable "{stats.name}": the state\'s {name} has the shape {column.shape}, and'
                f" needs {shape}"
            )

    def with_state(places: Keys, weights: Any) -> Batch:
        chosen = {name: column[places] for name, column in columns.items()}
        if EXTENDED in chosen:
            chosen[EXTENDED] |= has_embedding(weights)
        return Batch(keys[places], {WEIGHTS: weights, **chosen})

    order = np.argsort(keys)
    sorted_keys, absent = keys[order], np.ones(len(keys), bool)
    for some, weights in variable.scan():
        found = np.searchsorted(sorted_keys, some)
        known = np.searchsorted(sorted_keys, some, side="right") > found
        absent[order[found[known]]] = False
        yield with_state(order[found[known]], weights[known])
        yield Batch(some[~known], {WEIGHTS: weights[~known]})

    # These keys get rows now, so that the model's state can be loaded after the optimizer's.
    absent_places = np.flatnonzero(absent)
    for piece in pieces(len(absent_places), stats):
        places = absent_places[piece]
        if "keys" not in entry:
            # A matrix has fresh state for the keys that had no row. They need none now.
            fresh = variable.pull(keys[places], columns=list(columns))
            places = places[np.any([(v != columns[k][places]).any(1) for k, v in fresh.items()], 0)]
        yield with_state(places, view.weights_of_absent(keys[places]))

    if _WAITING + "keys" in entry and isinstance(stats.spec.admission, MinCount):
        waiting = check_keys(entry[_WAITING + "keys"], what)
        counted = _columns_of(
            entry, [name for name in stats.columns if name in _COUNTERS], _WAITING
        )
        kept = ~variable.contains(waiting) & ~np.isin(waiting, keys)
        yield Batch(waiting[kept], {k: v[kept] for k, v in counted.items()}, waiting=True)
