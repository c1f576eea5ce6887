"""The base of the tensors that stand for rows in a store, and hold none themselves."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsekv._errors import ArgumentError

# The methods and properties that need no values, by what answers them.
_OF_SHAPE = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "nbytes"}
_OF_PLACEMENT = {
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xla", "is_xpu"),
    *("dtype", "grad_dtype", "element_size", "itemsize", "is_floating_point", "is_complex"),
    *("new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}
_OF_TENSOR = {
    *("requires_grad", "grad_fn", "is_leaf", "retains_grad", "_version", "_base"),
    *("layout", "is_sparse", "is_mkldnn", "is_nested", "is_quantized", "is_contiguous"),
    *("grad", "__hash__", "__dir__", "_is_view", "is_inference", "is_conj", "is_neg"),
}


def name_of(func: Callable[..., Any]) -> str:
    """The name of a function, a method or a property that __torch_function__ is given."""
    name = getattr(func, "__name__", "")
    # Without str(), PyTorch 2.11 compiles this for a property and then reuses it for a method.
    return str(func.__self__.__name__) if name == "__get__" else name  # type: ignore[attr-defined]


class Opaque(torch.Tensor):
    """Has a shape, a type and a device. Any use of its values raises."""

    def _shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _placement(self) -> torch.Tensor:
        """Returns an empty tensor with the device and the dtype to report."""
        raise NotImplementedError

    def _refusal(self, name: str) -> str:
        """Returns the message for a call of `name`, which needs the values."""
        raise NotImplementedError

    def _special(self, name: str) -> Any:
        """Returns the result of a call that the subclass allows, or None."""
        return None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Opaque))
        is_subject = bool(args) and args[0] is first
        if is_subject and name in _OF_TENSOR:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _OF_SHAPE:
            shaped = torch.empty(first._shape(), dtype=first._placement().dtype, device="meta")
            return func(shaped, *args[1:], **kwargs)
        # In x.to(weight) and x.type_as(weight), only the weight's device and dtype count.
        if name in (_OF_PLACEMENT if is_subject else ("to", "type_as")):
            return func(*tree_map_only(Opaque, lambda each: each._placement(), args), **kwargs)
        if is_subject and (result := first._special(name)) is not None:
            return result
        raise ArgumentError(first._refusal(name))

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __deepcopy__(self, memo: Any) -> Any:
        raise ArgumentError(self._refusal("deepcopy"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ArgumentError(self._refusal("saving"))
