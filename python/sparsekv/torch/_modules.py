"""The counterparts of nn.Embedding and nn.EmbeddingBag."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from sparsekv._arrays import as_integer, as_keys, as_uint64, choose
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._rows import reads_zeros
from sparsekv._variables import Missing, SparseVariable, assign_matrix
from sparsekv.torch import _other_optimizers  # noqa: F401  It must see every StoredWeight.
from sparsekv.torch._bags import BagArguments
from sparsekv.torch._callers import outermost_frame
from sparsekv.torch._entries import bytes_copied, is_loaded_already
from sparsekv.torch._lookup import Request, look_up
from sparsekv.torch._model_state import ENTRY_NAMES, NewWeights, table_entries
from sparsekv.torch._operator import give_anchor, look_up_in_graph
from sparsekv.torch._ranks import change_once
from sparsekv.torch._table import SHARE, StoredWeight, Table
from sparsekv.torch._table_view import TableView

Mode: TypeAlias = Literal["sum", "mean", "max"]
_Model = TypeVar("_Model")

_NO_EXPORT = (
    "a model whose tables are in a store cannot be exported, traced or scripted; do that to"
    " sparsekv.torch.materialize(model)"
)
# The version that PyTorch records for a module that never set one, as those of 0.1.0 did not.
VERSION_WITHOUT_ROWS = 1


def check_mode(mode: str) -> str:
    return choose(mode, "mode", {name: name for name in ("sum", "mean", "max")})


def share(model: _Model) -> _Model:
    """Returns a copy of the model that uses the same stored tables, as for another thread.

    The copy has its own dense parameters and gradients, and so needs its own optimizer.
    """
    return copy.deepcopy(model, {SHARE: True})  # type: ignore[dict-item]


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
        super().__setstate__(state)
        self._tie_to(self.weight)
        self._table.placement = self._like

    def __prepare_scriptable__(self) -> None:
        raise ArgumentError(_NO_EXPORT)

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

    def named_parameters(  # type: ignore[override]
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
        elif not isinstance(anchor := self._parameters.get("weight"), StoredWeight):  # type: ignore[assignment]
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


def _is_traced(keys: Any) -> bool:
    """Whether a tool other than torch.compile is recording the operations."""
    by_make_fx = torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None
    return (
        by_make_fx or torch._C._get_tracing_state() is not None or isinstance(keys, torch.fx.Proxy)
    )


def look_up_all(
    wanted: Sequence[tuple[StoredModule, BagArguments, str | None]],
    show: Any = None,
    click: Any = None,
) -> list[torch.Tensor]:
    """Looks up keys in many modules' tables, with one round trip to each store.

    Each item has a module, the keys or bags, and how to pool them, or None for each key's row.
    """
    compiling = torch.compiler.is_dynamo_compiling()
    if torch.compiler.is_exporting() or (
        wanted and not compiling and _is_traced(wanted[0][1].keys)
    ):
        raise ArgumentError(_NO_EXPORT)
    requests = [module._request(arguments, mode) for module, arguments, mode in wanted]
    if compiling:
        outputs = look_up_in_graph(requests, show, click)
    else:
        outputs = look_up(requests, show, click)
    placed = []
    for (module, arguments, _), output in zip(wanted, outputs, strict=True):
        # An output goes to the module's device or, if that is the CPU, to the keys' device.
        follows_keys = module._like.is_cpu and isinstance(arguments.keys, torch.Tensor)
        device = arguments.keys.device if follows_keys else module._like.device
        placed.append(output.to(device, module._like.dtype))
    return placed


class Embedding(StoredModule):
    """nn.Embedding on a stored variable. Any 64-bit integer is a key.

    Args:
        variable: From create_sparse.
        num_embeddings: Gives `weight` its shape, and lets state_dict() be that of an nn.Embedding
            of this size. It does not limit the keys.
        padding_idx: A key that is never trained. It reads as zeros unless it has been assigned.
        missing: What an unknown key reads as: its first value ("init") or "zeros".
        freeze: Gives the variable no gradients.
    """

    def __init__(
        self,
        variable: SparseVariable,
        *sizes: None,
        num_embeddings: int | None = None,
        padding_idx: int | None = None,
        missing: Missing = "init",
        freeze: bool = False,
        **others: None,
    ) -> None:
        super().__init__(
            variable,
            num_embeddings=num_embeddings,
            padding_idx=padding_idx,
            missing=missing,
            freeze=freeze,
        )
        if sizes or others:
            raise ArgumentTypeError(
                f"Embedding takes no {next(iter(others), 'size')}. Its dim, initializer and"
                " optimizer are the variable's, and its other arguments go by name"
            )

    def forward(self, input: torch.Tensor, *, show: Any = None, click: Any = None) -> torch.Tensor:
        """Returns a tensor of the keys' shape plus (dim,).

        `show` and `click` go with the gradients to a click-through variable. They may lack the
        keys' last axes, as a batch's labels do.
        """
        return look_up_all([(self, BagArguments(input), None)], show, click)[0]


class EmbeddingBag(StoredModule):
    """nn.EmbeddingBag on a stored variable. An empty bag gives zeros.

    Args:
        variable: From create_sparse.
        mode: "sum", "mean" or "max".
        num_embeddings: See Embedding.
        padding_idx: A key that is left out of every bag.
        include_last_offset: The offsets have one more entry, the end of the last bag.
        missing: What an unknown key reads as: its first value ("init") or "zeros".
        freeze: Gives the variable no gradients.
    """

    def __init__(
        self,
        variable: SparseVariable,
        mode: Mode = "mean",
        *,
        num_embeddings: int | None = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        missing: Missing = "init",
        freeze: bool = False,
    ) -> None:
        super().__init__(
            variable,
            num_embeddings=num_embeddings,
            padding_idx=padding_idx,
            missing=missing,
            freeze=freeze,
        )
        self.mode = check_mode(mode)
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        show: Any = None,
        click: Any = None,
    ) -> torch.Tensor:
        """Pools each row of a 2-D input, or the bags of a 1-D one that start at `offsets`.

        `show` and `click`, one for each bag, go with the gradients to a click-through variable.
        """
        layout: Any = "bounds" if self.include_last_offset else "starts"
        arguments = BagArguments(input, offsets, per_sample_weights, layout)
        return look_up_all([(self, arguments, self.mode)], show, click)[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def tie_tables(model: Any) -> list[StoredModule]:
    """Ties the weights of the modules that use one variable, and returns one module for each.

    `model` is a module, or several.
    """
    found: dict[SparseVariable, StoredModule] = {}
    for root in [model] if isinstance(model, torch.nn.Module) else model:
        if not isinstance(root, torch.nn.Module):
            raise ArgumentTypeError("SparseOptimizer takes the model itself, not its parameters")
        for module in root.modules():
            if not isinstance(module, StoredModule):
                continue
            first = found.setdefault(module.variable, module)
            if module._table is not first._table:
                if (taken := module._table.gradients.take()) is not None:
                    first._table.gradients.add(taken)
                for each in list(module._table.modules):
                    each._tie_to(first.weight)
    return list(found.values())


def require_tables(model: Any) -> list[StoredModule]:
    if found := tie_tables(model):
        return found
    raise ArgumentError("the model has no Embedding, EmbeddingBag or collection of sparsekv's")
