"""Keeps saves, loads and closing right while a pass cache holds changes that the store lacks."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol

from sparsekv._errors import Error
from sparsekv._logging import logger

if TYPE_CHECKING:
    from sparsekv._store import Store
    from sparsekv._variables import SparseVariable


class Cache(Protocol):
    """A copy of some of a variable's rows, which is trained outside the store."""

    variable: SparseVariable
    lock: threading.RLock  # While it is held, the copy does not change.

    def write_back(self) -> None:
        """Sends the store the changes that it lacks."""

    def invalidate(self) -> None:
        """Forgets any changes, and fetches the rows again before their next use."""


_serial_numbers = itertools.count()
_caches: dict[int, weakref.ref[Cache]] = {}
os.register_at_fork(after_in_child=_caches.clear)


def register(cache: Cache) -> None:
    """Call it before fetching any row. It lasts as long as the cache."""
    number, forget = next(_serial_numbers), _caches.pop
    _caches[number] = weakref.ref(cache, lambda _: forget(number, None))


def _select(store: Store | None, name: str | None) -> list[Cache]:
    """Oldest first, which is the order in which to lock them. None stands for all."""
    return [
        cache
        for reference in _caches.copy().values()
        if (cache := reference()) is not None
        and (store is None or cache.variable.store is store._innermost)
        and name in (None, cache.variable.name)
    ]


def write_back(store: Store | None, name: str | None = None) -> None:
    """Call it before a save or a close. A cache that fails does not stop the others."""
    with ExitStack() as stack:
        for cache in _select(store, name):
            stack.callback(cache.write_back)


@contextmanager
def replacing(store: Store | None, name: str | None = None) -> Iterator[None]:
    """Put it around a load or a drop. The caches then go on from the store's rows."""
    unwritten: dict[Cache, Error] = {}
    with ExitStack() as locks:
        for cache in _select(store, name):
            locks.enter_context(cache.lock)
            # The load may fail, or leave this variable alone. But it may also be the cure for a
            # store that refuses writes, so an error here must not stop it.
            try:
                cache.write_back()
            except Error as error:
                unwritten[cache] = error
        try:
            yield
        finally:
            # Selected again, since the next pass may have begun its fetch meanwhile.
            for cache in _select(store, name):
                if cache not in unwritten:
                    cache.invalidate()
        for cache, failure in unwritten.items():
            cache.invalidate()
            logger.warning(
                'variable "%s": the pass goes on from the store\'s rows, without the changes that'
                " it could not write back: %s",
                cache.variable.name,
                failure,
            )
