"""The rows of a model's deep copy or pickle, which live in a store of their own."""

from typing import Any, NamedTuple

from sparsekv._arrays import Floats, Keys
from sparsekv._errors import ArgumentError
from sparsekv._open import LargeScaleKV
from sparsekv._rows import WEIGHTS, Batch, Counters
from sparsekv._variables import SparseVariable
from sparsekv.torch._entries import describe_limit, limit_bytes
from sparsekv.torch._table_view import TableView, pieces

# Keys in a deep copy's memo. They cannot clash with its own, which are numbers.
_BYTES_COPIED = "sparsekv: bytes copied"
_COPY_OF = "sparsekv: the copy of"


class PrivateStore(LargeScaleKV):
    """A store in memory, which closes when the last copied model that uses it is collected."""


class Snapshot(NamedTuple):
    """All that decides what a variable's keys read as."""

    name: str
    spec: str
    stored_seed: int
    keys: Keys
    rows: Floats


def take(variable: SparseVariable, bytes_used: int = 0) -> Snapshot:
    view, store = TableView(variable), variable._store
    stats = view.stats()
    if bytes_used + view.copy_bytes(stats, [WEIGHTS]) > limit_bytes():
        raise ArgumentError(
            f'variable "{variable.name}" takes a copy of the model above {describe_limit()}. To'
            " keep its rows, use sparsekv.torch.save_checkpoint. For a copy of the model that uses"
            " the same tables, use sparsekv.torch.share"
        )
    keys, rows = view.sorted_rows(stats, [WEIGHTS])
    seed = store._rows.counters(stats.name).stored_seed
    return Snapshot(stats.name, store._native.known_spec(stats.name), seed, keys, rows[WEIGHTS])


def restore(snapshot: Snapshot, store: PrivateStore) -> SparseVariable:
    name, spec, seed, keys, rows = snapshot
    store._native.create_sparse(name, spec)
    batches = (
        Batch(keys[piece], {WEIGHTS: rows[piece]})
        for piece in pieces(len(keys), store._rows.fetch(name))
    )
    store._rows.replace(name, Counters(0, 0, 0, False, seed), batches)
    return SparseVariable(store, name)


def deep_copy(variable: SparseVariable, memo: dict[Any, Any]) -> SparseVariable:
    """Copies each variable once in a call of deepcopy, to one private store for each store."""
    if (_COPY_OF, variable) not in memo:
        snapshot = take(variable, used := memo.get(_BYTES_COPIED, 0))
        memo[_BYTES_COPIED] = used + snapshot.keys.nbytes + snapshot.rows.nbytes
        if (_COPY_OF, variable.store) not in memo:
            memo[_COPY_OF, variable.store] = PrivateStore()
        memo[_COPY_OF, variable] = restore(snapshot, memo[_COPY_OF, variable.store])
    copy: SparseVariable = memo[_COPY_OF, variable]
    return copy
