"""The list of live pass caches, whose changes must reach the store before a save, load or close."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from sparsekv._errors import Error
from sparsekv._logging import logger
from sparsekv._store_base import StoreBase


class Cache(Protocol):
    """A copy of some of a variable's rows, which is trained outside the store."""

    store: StoreBase
    name: str  # The variable's name.
    lock: "threading.RLock"  # While it is held, the copy does not change.

    def write_back(self) -> None:
        """Sends the store the changes that it does not have yet."""

    def invalidate(self) -> None:
        """Forgets any changes, and fetches the rows again before their next use."""


_serial_numbers = itertools.count()
_caches: dict[int, weakref.ref[Cache]] = {}
# Caches whose pass has ended, and whose changes the store does not have yet.
_kept: set[Cache] = set()
os.register_at_fork(after_in_child=_caches.clear)
os.register_at_fork(after_in_child=_kept.clear)


def register(cache: Cache) -> None:
    """Lists the cache until it is collected. Call it before the cache fetches any row."""
    number, forget = next(_serial_numbers), _caches.pop
    _caches[number] = weakref.ref(cache, lambda _: forget(number, None))


def _select(store: StoreBase | None, name: str | None) -> list[Cache]:
    """Returns the caches of this store and variable, where None matches any.

    They come oldest first, which is the order in which to lock them.
    """
    return [
        cache
        for reference in _caches.copy().values()
        if (cache := reference()) is not None
        and (store is None or cache.store is store._innermost)
        and name in (None, cache.name)
    ]


def write_back(store: StoreBase | None, name: str | None = None) -> None:
    """Call it before a save or a close. A cache that fails does not stop the others."""
    with ExitStack() as stack:
        for cache in _select(store, name):
            stack.callback(_write_back, cache)


def _write_back(cache: Cache) -> None:
    cache.write_back()
    _kept.discard(cache)


def keep_until_written(cache: Cache) -> None:
    _kept.add(cache)


def write_back_kept(store: StoreBase, name: str) -> None:
    """Call it before using a variable's rows in the store."""
    if _kept:
        for cache in _kept.intersection(_select(store, name)):
            _write_back(cache)


@contextmanager
def replacing(store: StoreBase | None, name: str | None = None) -> Iterator[None]:
    """Wrap a load or a drop in this, so that the caches fetch their rows again afterwards."""
    unwritten: dict[Cache, Error] = {}
    with ExitStack() as locks:
        for cache in _select(store, name):
            locks.enter_context(cache.lock)
            # Keep the changes in case the load fails or lacks this variable. An error here must not
            # stop the load, since a load is how a store that refuses writes is repaired.
            try:
                _write_back(cache)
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
            _kept.discard(cache)
            logger.warning(
                'variable "%s": the pass goes on from the store\'s rows, without the changes that'
                " it could not write back: %s",
                cache.name,
                failure,
            )
