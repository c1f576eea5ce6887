"""A table's entries in a model's state_dict: `weight`, or else `keys`, `rows` and `seed`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from sparsekv._arrays import Keys, as_floats, as_keys
from sparsekv._errors import ArgumentError
from sparsekv._results import VariableStats
from sparsekv._rows import WEIGHTS, Batch
from sparsekv._variables import Columns, DenseVariable
from sparsekv.torch._entries import Copies, limit_bytes
from sparsekv.torch._opaque import Opaque
from sparsekv.torch._table_view import TableView, pieces

ENTRY_NAMES = ("weight", "keys", "rows", "seed")
# The column that says whether a click-through row has more than its first weight.
EXTENDED = "extended"


def state_columns(stats: VariableStats) -> list[str]:
    """The columns that are the optimizer's, and not the model's."""
    return [name for name in stats.columns if name != WEIGHTS]


def has_embedding(weights: Any) -> Any:
    """The value that the column "extended" needs, for a row to keep these weights."""
    return weights[:, 1:].any(axis=1, keepdims=True)


def table_entries(view: TableView, copies: Copies, bytes_used: int) -> dict[str, torch.Tensor]:
    """`bytes_used` is how much the same call of state_dict has copied from other tables."""
    variable, stats = view.variable, view.stats()
    if bytes_used + view.copy_bytes(stats, [WEIGHTS]) > limit_bytes():
        return {"weight": copies.reference(variable, (view.size or 0, stats.spec.dim))}
    keys, rows = view.copy(stats, [WEIGHTS])
    if keys is None:
        return {"weight": copies.entry(variable, rows[WEIGHTS])}
    seed = np.array(variable._store._rows.counters(variable.name).stored_seed, np.uint64)
    arrays = {"keys": keys, "rows": rows[WEIGHTS], "seed": seed.view(np.int64)}
    return {name: copies.entry(variable, array) for name, array in arrays.items()}


def check_keys(given: Any, what: str) -> Keys:
    keys = as_keys(given)
    if keys.ndim != 1 or not (np.diff(np.sort(keys)) != 0).all():
        raise ArgumentError(f"{what} must be a 1-D tensor in which no key repeats")
    return keys


class KeyedWeight(Opaque):
    """A table's `keys`, `rows` and `seed`, as one entry that goes under the name `weight`.

    For a model in DDP or torch.compile, set_state_dict passes on only the parameters' names.
    """

    entries: dict[str, torch.Tensor]

    @staticmethod
    def of(entries: dict[str, torch.Tensor]) -> "KeyedWeight":
        weight = torch.empty(0, device="cpu").as_subclass(KeyedWeight)
        weight.entries = entries
        return weight

    def _shape(self) -> tuple[int, ...]:
        return self.entries["rows"].shape

    def _placement(self) -> torch.Tensor:
        return self.entries["rows"].new_empty(0)

    def _special(self, name: str) -> Any:
        return self if name in ("detach", "to", "cpu") else None

    def _refusal(self, name: str) -> str:
        return (
            f"this entry has the keys and rows that LoadPlanner read, and is no matrix for {name}."
            " Pass its state to load_state_dict or set_state_dict, and then take a new state_dict()"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{len(self)} keys and their rows>"


class NewWeights:
    """The weights that a state gives a table. The constructor checks them."""

    def __init__(self, view: TableView, entries: Mapping[str, Any], prefix: str) -> None:
        if isinstance(weight := entries.get("weight"), KeyedWeight):
            entries = weight.entries
        for name, entry in entries.items():
            if not isinstance(entry, torch.Tensor) or entry.is_meta:
                raise ArgumentError(f"{prefix}{name} must be a tensor that has values")
        self._view, self._stats = view, view.stats()
        self._is_matrix = "rows" not in entries
        name = "weight" if self._is_matrix else "rows"
        self._rows = entries[name]
        if self._is_matrix:
            count = view.size if view.size is not None else len(torch.atleast_1d(self._rows))
            self._keys = np.arange(count)
        else:
            self._keys = check_keys(entries["keys"], f"{prefix}keys")
        if self._rows.shape != (shape := torch.Size([len(self._keys), self._stats.spec.dim])):
            raise ArgumentError(
                f"size mismatch for {prefix}{name}: the state has the shape {self._rows.shape},"
                f" and the model needs {shape}"
            )
        self._seed = int(as_keys(entries["seed"])) % 2**64 if "seed" in entries else None

    def write(self) -> None:
        """Replaces the table's rows. Keys that keep a row also keep their optimizer state."""
        store, name = self._view.variable._store, self._stats.name
        counters = store._rows.counters(name)
        seed = counters.stored_seed if self._seed is None else self._seed
        # Skipping a load that would change nothing lets a read-only store take its own state.
        if seed == counters.stored_seed and self._is_in_store():
            return
        with self._view.variable.store._replacing(name):
            store._rows.replace(name, counters._replace(stored_seed=seed), self._batches())

    def _pieces(self) -> Iterator[tuple[Keys, Any, Any]]:
        """Yields the keys that need rows, their weights, and which of them have rows now."""
        variable = self._view.variable
        for piece in pieces(len(self._keys), self._stats):
            keys, weights = self._keys[piece], as_floats(self._rows[piece], "the rows")
            present = variable.contains(keys)
            needed = np.ones_like(present)
            if self._is_matrix and self._view.missing == "init":
                # A matrix has first values for the keys that had no row. They need none now.
                needed[~present] = (variable.pull(keys[~present]) != weights[~present]).any(axis=1)
            yield keys[needed], weights[needed], present[needed]

    def _is_in_store(self) -> bool:
        count = 0
        for keys, weights, present in self._pieces():
            if not present.all() or self._view.variable.pull(keys).tobytes() != weights.tobytes():
                return False
            count += len(keys)
        return count == len(self._view.variable)

    def _batches(self) -> Iterator[Batch]:
        variable, state = self._view.variable, state_columns(self._stats)
        written = [np.empty(0, np.int64)]
        for keys, weights, present in self._pieces():
            written.append(keys)
            yield Batch(keys[~present], {WEIGHTS: weights[~present]})
            keys, weights = keys[present], weights[present]
            columns: Columns = variable.pull(keys, columns=state) if state else {}
            if EXTENDED in columns:
                all_zero = columns[EXTENDED] & ~has_embedding(variable.pull(keys))
                columns[EXTENDED] = all_zero | has_embedding(weights)
            yield Batch(keys, {WEIGHTS: weights, **columns})
        if self._stats.waiting_keys:
            keys, columns = self._view.sorted_rows(self._stats, state, waiting_keys=True)
            kept = ~np.isin(keys, np.concatenate(written))
            yield Batch(keys[kept], {k: v[kept] for k, v in columns.items()}, waiting=True)


def set_dense(variable: DenseVariable, value: torch.Tensor) -> None:
    """Sets the array, and keeps the optimizer's state, which a plain assign would reset."""
    rows = variable._store._rows
    columns = variable.pull(columns=list(rows.fetch(variable.name).columns))
    if not np.array_equal(columns[WEIGHTS], new := as_floats(value, variable.name)):
        changes = rows.changes[variable.name]
        variable.assign(columns | {WEIGHTS: new})
        # Only an optimizer's state refers to a dense variable, and that is still valid.
        rows.changes[variable.name] = changes
