"""Checkpoints that hold a model's dense half and its tables together."""

import io
import warnings
from concurrent.futures import Future
from typing import Any

import torch

from sparsekv._arrays import PathLike
from sparsekv._errors import FileError
from sparsekv._results import SaveResult
from sparsekv._store import Store


def save_checkpoint(
    store: Store, directory: PathLike, state: Any, *, incremental: bool = False, wait: bool = True
) -> SaveResult | Future[SaveResult]:
    """Saves every variable and `state`, such as {"model": model.state_dict()}, in one commit.

    `state` goes through torch.save, and may take 1 GiB. With several ranks, call it on one. See
    Store.save_all for the rest.
    """
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        warnings.warn(
            f"the state has {', '.join(unsafe)}, so load_checkpoint will need weights_only=False",
            stacklevel=2,
        )
    if wait:
        return store.save_all(directory, incremental=incremental, attachment=buffer.getvalue())
    return store.save_all(
        directory, incremental=incremental, attachment=buffer.getvalue(), wait=False
    )


def load_checkpoint(
    store: Store, directory: PathLike, *, map_location: Any = None, weights_only: bool = True
) -> Any:
    """Loads every variable, and returns the state that was saved with them.

    `map_location` and `weights_only` are those of torch.load.
    """
    attachment = store.load_all(directory)
    if attachment is None:
        raise FileError(
            f"the variables of {directory!r} are loaded, but it has no state, since"
            " save_checkpoint did not write it"
        )
    return torch.load(io.BytesIO(attachment), map_location=map_location, weights_only=weights_only)
