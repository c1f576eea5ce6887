"""The part of a store that the modules below `_store` use, so that none of them imports it."""

from sparsekv import _native
from sparsekv._rows import Rows


class StoreBase:
    """A native store and the access to its rows. `Store` adds the public methods."""

    _is_on_servers = False
    # Set at exit, if a communicator will use the store after Python has ended.
    _ends_with_process = False

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        self._rows = Rows(native)

    @property
    def _innermost(self) -> "StoreBase":
        """This store or, for a Communicator, the store that it wraps."""
        return self
