"""Lets torch.distributed.checkpoint load stored tables, whatever their number of rows.

dcp.load(state, checkpoint_id=path, planner=sparsekv.torch.dcp.LoadPlanner())
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from sparsekv._errors import ArgumentError
from sparsekv.torch._entries import note_written, variable_of
from sparsekv.torch._model_state import ENTRY_NAMES, KeyedWeight

__all__ = ["LoadPlanner"]


def _dicts_in(value: Any, path: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yields each nested dict, with the text that starts the checkpoint's names for its values."""
    if isinstance(value, dict):
        yield path, value
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from _dicts_in(item, f"{path}{key}.")


def _fit_entries(path: str, target: dict[Any, Any], saved: dict[str, Any]) -> list[str]:
    """Replaces the entries in `target` with empty tensors for those that were saved.

    Returns the prefix of each table whose `keys` and `rows` should become one entry, `weight`.
    """
    entries = {key: value for key, value in target.items() if variable_of(value) is not None}
    if "step" in entries:
        # An optimizer's entry is a dict of its own.
        names = {"": [name.removeprefix(path) for name in saved if name.startswith(path)]}
    else:
        prefixes = {key[: key.rfind(".") + 1] for key in entries}
        names = {each: [n for n in ENTRY_NAMES if path + each + n in saved] for each in prefixes}
    # dcp.load copies the outermost dict, and copies back only the names that it had.
    fixed = {prefix for prefix in names if not path and prefix + "rows" in entries}
    for prefix, its_names in names.items():
        if prefix in fixed and "weight" in its_names:
            raise ArgumentError(
                f"the checkpoint has {prefix}weight, and the model has {prefix}rows; give the"
                " module num_embeddings, and no keys beyond it"
            )
        # If the checkpoint lacks the table, the entries stay, and PyTorch reports them as missing.
        for key in [key for key in entries if its_names and key[: key.rfind(".") + 1] == prefix]:
            note_written(target.pop(key))
        for name in its_names:
            tensor = saved[path + prefix + name]
            target[prefix + name] = torch.empty(tensor.size, dtype=tensor.properties.dtype)
    return [prefix for prefix in names if "rows" in names[prefix] and prefix not in fixed]


class LoadPlanner(DefaultLoadPlanner):
    """Gives each stored table's entries the names and sizes that they have in the checkpoint.

    PyTorch's own planner loads into tensors of the present shape. That suits only tables that have
    `num_embeddings` and no key beyond it.
    """

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        items = {} if metadata is None else metadata.state_dict_metadata
        saved = {k: v for k, v in items.items() if isinstance(v, TensorStorageMetadata)}
        keyed = [
            (target, prefix)
            for path, target in list(_dicts_in(state_dict, ""))
            for prefix in _fit_entries(path, target, saved)
        ]
        super().set_up_planner(state_dict, metadata, is_coordinator)
        # The tensors to load into are now in the planner's flat dict, so the caller's may change.
        for target, prefix in keyed if self.flatten_state_dict else []:
            names = [name for name in ENTRY_NAMES if prefix + name in target]
            target[prefix + "weight"] = KeyedWeight.of({n: target.pop(prefix + n) for n in names})
