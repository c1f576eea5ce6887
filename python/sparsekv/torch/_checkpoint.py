"""Checkpoints that hold a model's dense parameters and its tables together."""

import io
import json
import os
import pickle
import warnings
import zipfile
from concurrent.futures import Future
from typing import Any, Literal, overload

import torch

from sparsekv import _native
from sparsekv._arrays import PathLike, as_save_path
from sparsekv._communicator import Communicator
from sparsekv._errors import Error, FileError
from sparsekv._results import SaveResult
from sparsekv._spec import decode_spec
from sparsekv._store import Store
from sparsekv.torch._entries import with_markers, with_references
from sparsekv.torch._ranks import change_once, gather_over_communicator, has_several_ranks
from sparsekv.torch._stored_module import StoredModule
from sparsekv.torch._table import StoredWeight
from sparsekv.torch._translate import find_tables


@overload
def save_checkpoint(
    store: Store,
    directory: PathLike,
    state: Any,
    *,
    incremental: bool = ...,
    wait: Literal[True] = ...,
) -> SaveResult: ...
@overload
def save_checkpoint(
    store: Store, directory: PathLike, state: Any, *, incremental: bool = ..., wait: Literal[False]
) -> Future[SaveResult]: ...
def save_checkpoint(
    store: Store, directory: PathLike, state: Any, *, incremental: bool = False, wait: bool = True
) -> SaveResult | Future[SaveResult]:
    """Saves every variable and `state`, such as {"model": model.state_dict()}, in one commit.

    The store saves its own rows, so the entries that state_dict() gave for them are left out. The
    rest of `state` goes through torch.save, and may take 1 GiB. With several ranks, call it on one.
    See Store.save_all for the other arguments.
    """
    buffer = io.BytesIO()
    torch.save(with_markers(state, store), buffer)
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        warnings.warn(
            f"the state has {', '.join(unsafe)}, so load_checkpoint will need allow_pickle=True",
            stacklevel=2,
        )
    if wait:
        return store.save_all(directory, incremental=incremental, attachment=buffer.getvalue())
    return store.save_all(
        directory, incremental=incremental, attachment=buffer.getvalue(), wait=False
    )


def _load_once(store: Store, directory: PathLike) -> bytes | None:
    """Loads the save, on a communicator once for all ranks, and returns its attachment."""
    if not isinstance(store, Communicator) or not has_several_ranks(store):
        return store.load_all(directory)
    loaded: list[bytes | None] = []
    what = f"load the checkpoint {os.fsdecode(as_save_path(directory))!r}"
    change_once(store, what, lambda: loaded.append(store.load_all(directory)))
    store._note_replaced(None)
    # Only the rank that loaded has the attachment.
    return b"".join(gather_over_communicator(store, b"".join(filter(None, loaded)))) or None


def load_checkpoint(
    store: Store, directory: PathLike, *, map_location: Any = None, allow_pickle: bool = False
) -> Any:
    """Loads every variable, and returns the state that was saved with them.

    On a communicator every rank must call it. The save is loaded once, and all return together.

    Pass the state's parts to load_state_dict before any training. `map_location` is that of
    torch.load. `allow_pickle` admits any object into the state, and so lets the checkpoint run
    code.
    """
    attachment = _load_once(store, directory)
    if attachment is None:
        raise FileError(
            f"the variables of {directory!r} are loaded, but it has no state, since"
            " save_checkpoint did not write it"
        )
    try:
        state = torch.load(io.BytesIO(attachment), map_location, weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        advice = "" if allow_pickle else "; if you trust it, pass allow_pickle=True"
        raise FileError(
            f"the variables of {directory!r} are loaded, but its state cannot be read{advice}"
        ) from error
    return with_references(state, store)


def _describe(shape: Any, dtype: Any, dim: int = 0) -> str:
    kind = str(dtype).removeprefix("torch.")
    return f"{kind} rows of dim {dim}" if shape is None else f"{kind} of shape {tuple(shape)}"


def check_save(model: torch.nn.Module, directory: PathLike, *, key: str = "model") -> list[str]:
    """Returns a sentence for each name, width or type in which a save does not fit the model.

    It reads no rows. The model may use sparsekv's modules, or be a plain model meant for
    `distribute`. Its parameters are looked for among the saved variables, and in the state that
    save_checkpoint was given: in state[key] if that exists, or else in the state itself.
    """
    folder = as_save_path(directory)
    try:
        manifest, attachment = _native.read_save(folder)
        variables = json.loads(manifest)["variables"]
        specs = {name: decode_spec(json.dumps(each["spec"])) for name, each in variables.items()}
        is_state = zipfile.is_zipfile(io.BytesIO(attachment))
        state = torch.load(io.BytesIO(attachment), "meta", weights_only=True) if is_state else {}
    except (Error, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise FileError(f"cannot read the save at {os.fsdecode(folder)}: {error}") from None
    state = state.get(key, state) if isinstance(state, dict) else {}
    tensors = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
    saved = {name: _describe(each.shape, each.dtype) for name, each in tensors.items()}
    saved |= {
        name: _describe(spec.shape, spec.dtype, spec.dim)
        for name, spec in specs.items()
        if name not in tensors
    }

    tables = find_tables(model)
    stored = {path: each for path, each in model.named_modules() if isinstance(each, StoredModule)}
    # A deep copy of a state holds the tables' rows, beside the saved variables that have them.
    saved = {k: v for k, v in saved.items() if k in specs or k.rpartition(".")[0] not in stored}
    # keep_vars spares the store from copying the rows.
    wanted = {
        name: _describe(each.shape, each.dtype)
        for name, each in model.state_dict(keep_vars=True).items()
        if name in saved
    }
    for name, each in model.named_parameters():
        if isinstance(each, StoredWeight):
            continue
        sparse = each in tables and (name in specs or name not in saved)
        if each.requires_grad or name in saved:
            wanted[name] = _describe(
                None if sparse else each.shape, each.dtype, each.shape[1] if sparse else 0
            )
    for module in stored.values():
        spec = module.variable.spec
        wanted[module.variable.name] = _describe(None, spec.dtype, spec.dim)
    return [
        f"{name}: the model has {wanted.get(name, 'none')}, and the save {saved.get(name, 'none')}"
        for name in sorted(wanted.keys() | saved.keys())
        if wanted.get(name) != saved.get(name)
    ]
