"""What a process keeps of one stored table, and the parameter that stands in for its rows."""

import functools
import itertools
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sparsekv._errors import ArgumentError
from sparsekv._variables import SparseVariable
from sparsekv.torch import _private_copy
from sparsekv.torch._callers import clipping_call, outermost_frame
from sparsekv.torch._entries import Copies
from sparsekv.torch._gradients import Gradients
from sparsekv.torch._opaque import Opaque, name_of
from sparsekv.torch._row_gradient import RowGradient

# In a deep copy's memo, this key asks for tables that share their rows with the original's.
SHARE = "sparsekv: share the tables"

_COMPILER = (
    "torch._dynamo",
    "torch._functorch._aot_autograd",
    "torch._functorch.aot_autograd",
    "torch._inductor",
    "torch._subclasses",
)
_serial_numbers = itertools.count()
tables_by_number: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()


class Table:
    """A variable, and its gradients since the last step. Modules with tied weights share one."""

    def __init__(self, variable: SparseVariable, size: int | None) -> None:
        self.variable, self.size = variable, size
        self.gradients = Gradients(variable, size)
        self.copies = Copies()
        # The store whose ranks load a state together. `distribute` sets it to its communicator.
        self.shared_by: Any = variable.store
        self.modules: weakref.WeakSet[Any] = weakref.WeakSet()
        # An empty tensor with the device and the dtype that the modules were last moved to.
        self.placement = torch.empty(0, dtype=torch.float32, device="cpu")
        # A compiled graph finds the table by this tensor, so that one graph serves many tables.
        self.number = torch.tensor(next(_serial_numbers), device="cpu")
        tables_by_number[int(self.number)] = self
        self.anchor: Any = None  # Takes the weight's place in a compiled graph. See _operator.py.

    @property
    def is_private_copy(self) -> bool:
        return isinstance(self.variable.store, _private_copy.PrivateStore)

    def check_trainable(self) -> None:
        if self.is_private_copy:
            raise ArgumentError(
                f'variable "{self.variable.name}" cannot be trained here, since this model was deep'
                " copied or unpickled, and so has private rows that no store keeps. For a copy that"
                " trains the same tables, use sparsekv.torch.share(model). To train on from this"
                " one, load its state_dict() into a model that is built on your store"
            )


class WeightData(Opaque):
    """A stored table's weight, without its gradient. It is what `detach()` and `.data` give."""

    table: Table

    def _shape(self) -> tuple[int, ...]:
        variable = self.table.variable
        return self.table.size or 0, variable._store._rows.describe(variable.name).spec.dim

    def _placement(self) -> torch.Tensor:
        return self.table.placement

    def _special(self, name: str) -> Any:
        if name not in ("detach", "data", "zeros_like"):
            return None
        # DDP broadcasts the tensor underneath, so that must be on the model's device.
        data = self.table.placement.as_subclass(_Zeros if name == "zeros_like" else WeightData)
        data.table = self.table
        return data

    def _refusal(self, name: str) -> str:
        if name in ("view_as", "register_hook", "register_post_accumulate_grad_hook"):
            advice = "Only a SparseOptimizer's step trains it, and it takes no hooks."
        else:
            advice = "Read rows by calling the module, or all of them with state_dict(). Set them"
            advice += " with load_state_dict, from_pretrained or the variable's initializer."
        return (
            f'variable "{self.table.variable.name}": its rows are in the store, so its `weight` has'
            f" no values for {name}. {advice} For a model with ordinary weights, use"
            " sparsekv.torch.materialize"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the weight of {self.table.variable!r}>"


class _Zeros(WeightData):
    """torch.distributed.checkpoint gives each parameter zeros_like(parameter) as its gradient."""


class StoredWeight(WeightData, torch.nn.Parameter):
    """Stands in for a table among a model's parameters, so that PyTorch's tools find the table.

    It is an input of each lookup, which is how autograd knows whether to compute its gradients.
    """

    @staticmethod
    def of(table: Table) -> "StoredWeight":
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=torch.float32, device="cpu")
            weight: StoredWeight = torch.Tensor._make_subclass(StoredWeight, empty, True)
        weight.table = table
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if outermost_frame(_COMPILER):
            # To trace weight.device and the like, the compiler inspects the tensor underneath.
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if name_of(func) == "backward" and kwargs and kwargs.get("inputs"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs | {"inputs": _with_anchors(kwargs["inputs"])})
        return WeightData.__torch_function__(func, types, args, kwargs)

    # These three are properties, since torch.compile can trace those.
    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.table.placement.device

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.table.placement.dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if torch.compiler.is_dynamo_compiling():
            return torch.Size([self.table.size or 0, self.table.anchor.shape[1]])
        return torch.Size(self._shape())

    @property
    def requires_grad(self) -> bool:
        return any(module._trained for module in self.table.modules)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        for module in self.table.modules:
            module._trained = bool(value)

    def requires_grad_(self, requires_grad: bool = True) -> "StoredWeight":
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> torch.Tensor | None:
        if outermost_frame(_COMPILER):
            return None  # The compiler would give it to its copy of the empty tensor underneath.
        gradients = self.table.gradients
        optimizer = gradients.optimizer()
        if optimizer is not None and (call := clipping_call()) is not None:
            optimizer._begin_clipping(call)
        # A rank with no gradient shows a zero, so that it joins in clipping and in GradScaler's
        # check for overflow, which all ranks must do together.
        if gradients.any() or (optimizer is not None and optimizer._needs_every_rank(self)):
            return gradients.shown()
        return None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        gradients = self.table.gradients
        if value is None or isinstance(value, _Zeros):
            gradients.clear()
        elif isinstance(value, RowGradient) and value._order is gradients.shown()._order:
            gradients.shown().copy_(value)
        else:
            raise ArgumentError(
                f'variable "{self.table.variable.name}": its gradient can only be set to None, or'
                " to a function of its present value. Several backward passes add up by themselves"
            )

    def __deepcopy__(self, memo: dict[Any, Any]) -> "StoredWeight":
        table = self.table
        variable = (
            table.variable if SHARE in memo else _private_copy.deep_copy(table.variable, memo)
        )
        copy = memo[id(self)] = _rebuild(variable, table.size)
        if SHARE in memo:
            copy.table.shared_by = table.shared_by
        return copy

    def _reduce_to_same_rows(self) -> tuple[Any, ...]:
        if self.table.is_private_copy:
            return self._reduce_with_rows()
        return _rebuild, (self.table.variable, self.table.size)

    def _reduce_with_rows(self) -> tuple[Any, ...]:
        return _rebuild_from_rows, (_private_copy.take(self.table.variable), self.table.size)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle has the rows, unless it takes the model to another process of the job."""
        return self._reduce_to_same_rows() if outermost_frame("ray.") else self._reduce_with_rows()


ForkingPickler.register(StoredWeight, StoredWeight._reduce_to_same_rows)


def _with_anchors(inputs: Any) -> Any:
    """Adds to backward's `inputs` the anchors of its tables, which a compiled graph trains."""
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    leaves = tree_leaves(inputs)
    anchors = [each.table.anchor for each in leaves if isinstance(each, StoredWeight)]
    return [*leaves, *anchors] if anchors else inputs


_backward = torch.autograd.backward


@functools.wraps(_backward)
def _backward_with_anchors(*args: Any, **kwargs: Any) -> None:
    if "inputs" in kwargs:
        kwargs["inputs"] = _with_anchors(kwargs["inputs"])
    _backward(*args, **kwargs)


# An older backward may not call __torch_function__, and would then leave the tables untrained.
if torch.__version__ < "2.14":
    torch.autograd.backward = _backward_with_anchors


def _rebuild(variable: SparseVariable, size: int | None) -> StoredWeight:
    return StoredWeight.of(Table(variable, size))


def _rebuild_from_rows(snapshot: _private_copy.Snapshot, size: int | None) -> StoredWeight:
    return _rebuild(_private_copy.restore(snapshot, _private_copy.PrivateStore()), size)
