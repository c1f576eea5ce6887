"""The tensor that a stored table's `weight.grad` gives."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves

from sparsekv._errors import ArgumentError
from sparsekv.torch._callers import clipping_call
from sparsekv.torch._opaque import name_of

# These would take row i for the row of key i, match the rows of different ranks, or count the rows.
_NEED_EVERY_ROW = {
    *("__getitem__", "__setitem__", "select", "narrow", "gather", "take", "nonzero", "to_sparse"),
    *("index_select", "index_fill", "index_fill_", "index_copy_", "index_add_", "index_put_"),
    *("all_reduce", "reduce", "broadcast", "all_gather", "set_"),
    *("mean", "median", "std", "var", "std_mean", "var_mean"),
}
_NO_VALUES = {"_base", "as_subclass", "device", "dtype", "is_sparse", "shape"}
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__"}


class Owner(Protocol):
    """The gradients of a table, which a RowGradient shows."""

    def shown(self) -> "RowGradient": ...
    def for_clipping(self, call: FrameType, operation: str) -> torch.Tensor: ...
    def check_is_same_on_all_ranks(self) -> None: ...
    def agree_on_overflow(self, found: torch.Tensor) -> None: ...
    def to_matrix(self) -> torch.Tensor: ...
    def clear(self) -> None: ...


class RowGradient(torch.Tensor):
    """The summed gradient of each key that was looked up, one row for each, in no stated order.

    Changing it in place changes what the step pushes. A tensor that is computed from it row by row
    is a RowGradient too.
    """

    _owner: "weakref.ref[Owner]"
    _order: object  # The same object in tensors whose rows belong to the same keys.
    _is_original: bool  # It is the table's gradient, and not a function of that.

    @staticmethod
    def of(tensor: torch.Tensor, owner: Owner, order: object) -> "RowGradient":
        gradient = tensor.as_subclass(RowGradient)
        gradient._owner, gradient._order, gradient._is_original = weakref.ref(owner), order, True
        return gradient

    def _derive(self, tensor: torch.Tensor, is_original: bool) -> "RowGradient":
        derived = tensor.as_subclass(RowGradient)
        derived._owner, derived._order = self._owner, self._order
        derived._is_original = is_original and self._is_original
        return derived

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, call = name_of(func), kwargs or {}, clipping_call()
        with torch._C.DisableTorchFunctionSubclass():
            if call is not None and any(word in name for word in ("norm", "mul", "clamp")):
                return func(_for_clipping(args[0], call, name), *args[1:], **kwargs)
            if name in _NO_VALUES:
                return func(*args, **kwargs)
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            first = next(each for each in tensors if isinstance(each, cls))
            if func is torch._amp_foreach_non_finite_check_and_unscale_:
                return _unscale(first._owner(), func, *args)
            if name == "__set__" and func.__self__.__name__ == "data":  # type: ignore[attr-defined]
                name, func = "copy_", torch.Tensor.copy_
            _check_rows_match(name, args, tensors)
            return first._apply_function(name, func, args, kwargs)

    def _apply_function(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        owner = self._owner()
        table = owner if self._is_original else None
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        writes &= name not in ("requires_grad_", "detach_")
        if table is not None and writes and table.shown()._order is not self._order:
            raise ArgumentError(
                "this is a stored table's gradient from before a later backward pass or step, so"
                " changing it would have no effect; take weight.grad again"
            )
        result = table.to_matrix() if table and name == "to_dense" else func(*args, **kwargs)
        if table is not None and name == "zero_":
            table.clear()
        plain = type(result) is torch.Tensor and name != "to_dense"
        if (
            plain
            and result.dim()
            and self.numel() in (result.numel(), len(result) * self.shape[-1])
        ):
            return self._derive(result, is_original=name in ("data", "detach"))
        # Here values leave our view, perhaps for a norm by which the caller will scale the step.
        numbers = [
            x for x in tree_leaves(result) if type(x) is torch.Tensor and x.is_floating_point()
        ]
        if owner is not None and not writes and (numbers or name in ("numpy", "tolist")):
            owner.check_is_same_on_all_ranks()
        return result


def _for_clipping(given: Any, call: FrameType, operation: str) -> Any:
    """Returns what an operation of a clipping call should act on, for a tensor or a list."""
    if isinstance(given, list | tuple):
        return [_for_clipping(each, call, operation) for each in given]
    is_original = isinstance(given, RowGradient) and given._is_original
    owner = given._owner() if is_original else None
    return given if owner is None else owner.for_clipping(call, operation)


def _check_rows_match(name: str, args: Any, tensors: list[torch.Tensor]) -> None:
    # These pair up lists or join tensors, so their arguments belong to different parameters.
    if name.startswith("_foreach") or name in ("cat", "concat"):
        return
    orders = {id(each._order) for each in tensors if isinstance(each, RowGradient)}
    others = [each for each in tensors if not isinstance(each, RowGradient)]
    by_mask = name.endswith("etitem__") and isinstance(args[1], RowGradient)
    by_row = len(orders) > 1 or any(each.dim() > 1 and len(each) > 1 for each in others)
    if by_row or (name in _NEED_EVERY_ROW and not by_mask):
        raise ArgumentError(
            f"{name} needs to know which row is which, but a stored table's gradient has rows only"
            " for the keys of its own lookups. Scale or clip it whole, or read it with to_dense()."
            " To change some keys' gradients, register a hook on the lookup's output. To average"
            ' over ranks, create the variable on a "sync" Communicator'
        )


def _unscale(
    owner: Owner | None, unscale: Callable[..., Any], gradients: Any, found: Any, scale: Any
) -> None:
    """GradScaler's check for overflow. The ranks then agree on whether to skip the step."""
    if torch.cuda.is_initialized():
        # GradScaler copies its scale to the CPU without waiting for the copy to finish.
        torch.cuda.synchronize()
    unscale(gradients, found, scale)
    if owner is not None:
        owner.agree_on_overflow(found)
