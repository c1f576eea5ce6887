"""How a module with a stored table takes part in parameters(), state_dict() and copies."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from sparsekv._arrays import as_integer, as_keys, as_uint64
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._rows import reads_zeros
from sparsekv._variables import Missing, SparseVariable, assign_matrix
from sparsekv.torch import _other_optimizers  # noqa: F401  It must see every StoredWeight.
from sparsekv.torch._bags import BagArguments
from sparsekv.torch._callers import outermost_frame
from sparsekv.torch._entries import bytes_copied, is_left_behind, is_loaded_already
from sparsekv.torch._lookup import Request
from sparsekv.torch._model_state import ENTRY_NAMES, NewWeights, table_entries
from sparsekv.torch._operator import give_anchor
from sparsekv.torch._ranks import change_once
from sparsekv.torch._table import StoredWeight, Table
from sparsekv.torch._table_view import TableView

NO_EXPORT = (
    "a model whose tables are in a store cannot be exported, traced or scripted; do that to"
    " sparsekv.torch.materialize(model)"
)
# The version that PyTorch records for a module that never set one, as those of 0.1.0 did not.
VERSION_WITHOUT_ROWS = 1


def _loads_its_own_tensors() -> bool:
    """Whether the state being loaded shares memory with the model's trained dense parameters.

    PyTorch shows a module only its own entries, so the others come from load_state_dict's frame.
    """
    call = outermost_frame("torch.nn.modules.module", depth=2)
    if call is None or call.f_code.co_name != "load_state_dict":
        return False
    state = call.f_locals["state_dict"]
    return any(
        type(state.get(name)) is torch.Tensor and state[name].data_ptr() == parameter.data_ptr()
        for name, parameter in call.f_locals["self"].named_parameters()
        if type(parameter) is torch.nn.Parameter and parameter.requires_grad and parameter.numel()
    )


class StoredModule(torch.nn.Module):
    """A module whose `weight` stands in for a variable in a store."""

    _version = 2
    weight: StoredWeight
    # torch.distributed.checkpoint expects an attribute for each name in the state_dict.
    keys = rows = seed = None

    def __init__(
        self,
        variable: SparseVariable,
        *,
        num_embeddings: int | None = None,
        padding_idx: int | None = None,
        missing: Missing = "init",
        freeze: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(variable, SparseVariable):
            raise ArgumentTypeError(
                f"{type(self).__name__} takes a variable, as in {type(self).__name__}("
                f'kv.create_sparse("name", dim)), and not {variable!r}. It needs no size'
            )
        if num_embeddings is not None:
            num_embeddings = as_integer(num_embeddings, "num_embeddings", 0, 2**63 - 1)
            if padding_idx is not None and -num_embeddings <= padding_idx < 0:
                padding_idx += num_embeddings
        self._start(StoredWeight.of(Table(variable, num_embeddings)), padding_idx, missing, freeze)

    def _start(
        self, weight: StoredWeight, padding_idx: int | None, missing: Missing, freeze: bool
    ) -> None:
        """Sets the attributes that a stored module has beyond those of any module."""
        reads_zeros(missing)
        self.missing = missing
        self.num_embeddings = weight.table.size
        self.padding_idx: int | None = None
        if padding_idx is not None:
            self.padding_idx = int(as_keys(as_uint64(padding_idx, "padding_idx")))
        self._trained = not freeze
        # An empty tensor that follows to() and half(), and so gives the output's device and dtype.
        # It is not a buffer, since DDP would broadcast a buffer in every forward pass.
        self._like = weight.table.placement
        self._tie_to(weight)

    def _tie_to(self, weight: StoredWeight) -> None:
        if "_table" in vars(self):
            self._table.modules.discard(self)
        self._parameters["weight"] = weight
        self._table: Table = weight.table
        if self._table.anchor is None:
            give_anchor(self._table)
        weight.table.modules.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, StoredWeight):
            self._trained, self.num_embeddings = value.requires_grad, value.table.size
            self._tie_to(value)
        else:
            raise ArgumentError(self.weight._refusal("an assignment to replace"))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {k: v for k, v in state.items() if k != "_table"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._tie_to(self.weight)
        self._table.placement = self._like

    def __prepare_scriptable__(self) -> None:
        raise ArgumentError(NO_EXPORT)

    @property
    def variable(self) -> SparseVariable:
        """The variable that has the rows."""
        return self._table.variable

    @property
    def embedding_dim(self) -> int:
        """The variable's dim."""
        return self.weight.shape[1]

    @property
    def freeze(self) -> bool:
        """Whether this module gives its variable no gradients."""
        return not self._trained

    @freeze.setter
    def freeze(self, value: bool) -> None:
        self._trained = not value

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `freeze`, and leaves alone any other module that uses the same variable."""
        for parameter in self.parameters():
            if parameter is not self.weight:
                parameter.requires_grad_(requires_grad)
        self.freeze = not requires_grad
        return self

    def reset_parameters(self) -> None:
        """Refused, since other processes may be using the rows."""
        raise ArgumentError(
            f'variable "{self.variable.name}" cannot draw its rows again; drop it and create it'
            " again, or load a state that was taken before training"
        )

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """As for any module. DDP alone is not shown `weight`, since the store averages tables."""
        found = super().named_parameters(prefix, recurse, remove_duplicate)
        if not recurse and outermost_frame("torch.nn.parallel.distributed"):
            return (each for each in found if not isinstance(each[1], StoredWeight))
        return found

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self._like = self._table.placement = fn(self._like)
        weight, self._parameters["weight"] = self.weight, None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["weight"] = weight

    def _view(self) -> TableView:
        return TableView(self.variable, self.num_embeddings, self.padding_idx, self.missing)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        self._table.copies.check()
        del destination[prefix + "weight"]
        entries = table_entries(
            self._view(), self._table.copies, bytes_copied(destination.values())
        )
        destination.update({prefix + name: entry for name, entry in entries.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # PyTorch's method runs the hooks, and loads whatever else the module has.
        weight, self._parameters["weight"] = self.weight, None
        unexpected: list[str] = []
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
            )
        finally:
            self._parameters["weight"] = weight
        entries = {n: state_dict[prefix + n] for n in ENTRY_NAMES if prefix + n in state_dict}
        unexpected_keys += [key for key in unexpected if key.removeprefix(prefix) not in entries]

        needed = ["keys", "rows"] if entries.keys() & {"keys", "rows"} else ["weight"]
        if not entries and local_metadata.get("version") == VERSION_WITHOUT_ROWS:
            self._note_state_without_rows()
        elif absent := [prefix + name for name in needed if name not in entries]:
            missing_keys += absent
        elif needed == ["weight"] and entries["weight"] is weight:
            return
        elif is_left_behind(self.variable, entries[needed[-1]]) and _loads_its_own_tensors():
            # The dense entries have followed the training, so the rows must not go back alone.
            return
        elif not is_loaded_already(self.variable, entries.values()):
            try:
                new = NewWeights(self._view(), entries, prefix)
            except ArgumentError as error:
                error_msgs.append(str(error))
                return
            self._table.copies.forget()
            change_once(self._table.shared_by, "load the model's state", new.write)

    def _note_state_without_rows(self) -> None:
        if not self._view().stats().rows:
            warnings.warn(
                f'variable "{self.variable.name}" has no rows, and neither has this state, which is'
                " from sparsekv 0.1.0. Load the save that was made with it",
                stacklevel=1,
            )

    def _request(self, arguments: BagArguments, mode: str | None) -> Request:
        trained = self._trained and torch.is_grad_enabled()
        if torch.compiler.is_dynamo_compiling():
            anchor = self._table.anchor
        elif not isinstance(anchor := self._parameters.get("weight"), StoredWeight):
            raise ArgumentError(
                f'variable "{self.variable.name}": its `weight` was replaced, as functional_call'
                " does; do that to sparsekv.torch.materialize(model)"
            )
        return Request(
            self._table,
            anchor if trained else None,
            arguments,
            mode,
            self.padding_idx,
            self.missing,
        )

    @classmethod
    def from_pretrained(
        cls,
        variable: SparseVariable,
        embeddings: ArrayLike | torch.Tensor,
        freeze: bool = True,
        *,
        keys: ArrayLike | None = None,
        **options: Any,
    ) -> Self:
        """Assigns a matrix's rows to `keys`, by default 0, 1, 2..., and returns a module."""
        if keys is None:
            options.setdefault("num_embeddings", (*np.shape(embeddings), 0)[0])
        module = cls(variable, freeze=freeze, **options)
        assign_matrix(variable, embeddings, keys)
        return module

    def extra_repr(self) -> str:
        settings = {"num_embeddings": None, "padding_idx": None, "missing": "init", "freeze": False}
        changed = [
            f"{k}={getattr(self, k)!r}" for k, v in settings.items() if getattr(self, k) != v
        ]
        return ", ".join([repr(self.variable), *changed])
