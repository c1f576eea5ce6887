"""Watches variables while they train."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from numpy.typing import ArrayLike

from sparsekv._arrays import Floats, as_keys, as_number
from sparsekv._errors import ArgumentError, ArgumentTypeError, UnknownVariableError
from sparsekv._logging import logger
from sparsekv._store import Store


class Monitor:
    """Hands some variables' values to `callback` every few seconds, on a thread of its own.

    A `with` block starts and stops it. An error ends the watching. It is logged at once, and
    raised by `stop`.

    Args:
        store: The store that has the variables.
        variables: The names of dense variables, or a dict from each name to the keys to pull (None
            for a dense variable).
        callback: Gets the arrays by name, with None for a variable that does not exist yet.
        every: Seconds from the end of one call to the start of the next.
    """

    def __init__(
        self,
        store: Store,
        variables: Iterable[str] | Mapping[str, ArrayLike | None],
        callback: Callable[[dict[str, Floats | None]], object],
        *,
        every: float = 5,
    ) -> None:
        if isinstance(variables, str):
            raise ArgumentTypeError(f"variables must be a list of names, such as [{variables!r}]")
        wanted = variables if isinstance(variables, Mapping) else dict.fromkeys(variables)
        self._keys = {k: None if v is None else as_keys(v).copy() for k, v in wanted.items()}
        self._store, self._callback, self._every = store, callback, as_number(every, "every")
        if not 0 < self._every <= 86_400:
            raise ArgumentError(f"every must be above 0 and at most a day, not {every}")
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self) -> None:
        """Starts watching. The first call of `callback` comes after `every` seconds."""
        if self._thread is None:
            self._stopping.clear()
            self._thread = threading.Thread(
                target=self._watch, name="sparsekv-monitor", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        """Stops watching, and waits for a call of `callback` that is in progress."""
        self._stopping.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
            self._thread = None
        if (error := self._error) is not None:
            self._error = None
            raise error

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _pull(self, name: str) -> Floats | None:
        try:
            return self._store.pull({name: self._keys[name]})[name]
        except UnknownVariableError:
            return None

    def _watch(self) -> None:
        try:
            while not self._stopping.wait(self._every):
                self._callback({name: self._pull(name) for name in self._keys})
        except Exception as error:
            self._error = error
            logger.exception("the monitor of %s has stopped: %s", list(self._keys), error)
