"""Brings the rows of coming batches in from disk while the present batch trains."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sparsekv._arrays import as_integer
from sparsekv._errors import ArgumentTypeError
from sparsekv._variables import SparseVariable

_Batch = TypeVar("_Batch")


@dataclass(frozen=True)
class _Prefetching(Generic[_Batch]):
    _loader: Iterable[_Batch]
    _keys_of: Callable[[_Batch], Mapping[SparseVariable, Any]]
    _depth: int

    def __iter__(self) -> Iterator[_Batch]:
        ahead: deque[_Batch] = deque()
        try:
            for batch in self._loader:
                for variable, keys in self._keys_of(batch).items():
                    if not isinstance(variable, SparseVariable):
                        raise ArgumentTypeError(
                            f"give keys by sparse variable, not by {variable!r}"
                        )
                    variable.prefetch(keys)
                ahead.append(batch)
                if len(ahead) > self._depth:
                    yield ahead.popleft()
        except Exception:
            # The batches before a bad one are still good.
            yield from ahead
            raise
        yield from ahead

    def __getattr__(self, name: str) -> Any:
        """Forwards to the loader's attributes, such as `sampler`."""
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]


def prefetch(
    loader: Iterable[_Batch],
    keys: Callable[[_Batch], Mapping[SparseVariable, Any]],
    depth: int = 2,
) -> _Prefetching[_Batch]:
    """Yields the loader's batches, while the store brings the next ones' rows in from disk.

    No row is copied ahead of its lookup, so none is stale. The result can be iterated again.

    Args:
        loader: A DataLoader, or any iterable.
        keys: Gives a batch's keys by variable, as in `lambda batch: {emb: batch["ids"]}`.
        depth: How many batches to look ahead.
    """
    return _Prefetching(loader, keys, as_integer(depth, "depth", 1, 1024))
