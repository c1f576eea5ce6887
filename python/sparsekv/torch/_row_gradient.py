"""The tensor that a stored table's `weight.grad` gives."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsekv._errors import ArgumentError
from sparsekv.torch._callers import clipping_call
from sparsekv.torch._opaque import name_of

# These would take row i for the row of key i, or match the rows of different ranks.
_BY_POSITION = {
    *("__getitem__", "__setitem__", "select", "narrow", "gather", "take", "nonzero", "to_sparse"),
    *("index_select", "index_fill", "index_fill_", "index_copy_", "index_add_", "index_put_"),
    *("all_reduce", "reduce", "broadcast", "all_gather"),
}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"}


class Owner(Protocol):
    """The gradients of a table, which a RowGradient shows."""

    def for_clipping(self, call: FrameType, operation: str) -> torch.Tensor: ...
    def check_norm_is_shared(self) -> None: ...
    def agree_on_overflow(self, found: torch.Tensor) -> None: ...
    def to_matrix(self) -> torch.Tensor: ...
    def clear(self) -> None: ...


class RowGradient(torch.Tensor):
    """The summed gradient of each key that was looked up, one row for each, in no stated order.

    Changing it in place changes what the step pushes.
    """

    # None in a tensor that was computed from a gradient, and so only has its order of rows.
    _owner: "weakref.ref[Owner] | None"

    @staticmethod
    def of(tensor: torch.Tensor, owner: Owner | None) -> "RowGradient":
        gradient = tensor.as_subclass(RowGradient)
        gradient._owner = None if owner is None else weakref.ref(owner)
        return gradient

    def owner(self) -> Owner | None:
        return None if self._owner is None else self._owner()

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
                return func(
                    *tree_map_only(cls, lambda g: g._for_clipping(call, name), args), **kwargs
                )
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            first = next(each for each in tensors if isinstance(each, cls))
            owner = first.owner()
            if func is torch._amp_foreach_non_finite_check_and_unscale_:
                return _unscale(owner, func, *args)
            _check_allowed(name, tensors)
            if owner is not None and name in _NORMS:
                owner.check_norm_is_shared()
            if owner is not None and name == "to_dense":
                return owner.to_matrix()
            result = func(*args, **kwargs)
            if owner is not None and name == "zero_":
                owner.clear()
            if (
                type(result) is torch.Tensor
                and result.shape == first.shape
                and name != "as_subclass"
            ):
                return cls.of(result, owner if name in ("data", "detach") else None)
            return result

    def _for_clipping(self, call: FrameType, operation: str) -> torch.Tensor:
        owner = self.owner()
        tensor = self if owner is None else owner.for_clipping(call, operation)
        return tensor.as_subclass(torch.Tensor)


def _check_allowed(name: str, tensors: list[torch.Tensor]) -> None:
    others = [each for each in tensors if not isinstance(each, RowGradient)]
    # A foreach function pairs its lists, so the other tensors belong to other parameters.
    by_row = not name.startswith("_foreach") and any(x.dim() > 1 and len(x) > 1 for x in others)
    if by_row or name in _BY_POSITION:
        raise ArgumentError(
            f"{name} needs to know which row is which, but a stored table's gradient has rows only"
            " for the keys that were looked up. Scale or clip it whole, or read it with to_dense()."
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
