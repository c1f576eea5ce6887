"""The counterparts of nn.Embedding and nn.EmbeddingBag."""

import copy
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from sparsekv._arrays import choose
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._variables import Missing, SparseVariable
from sparsekv.torch._autograd import look_up
from sparsekv.torch._bags import BagArguments
from sparsekv.torch._callers import is_called_by_export
from sparsekv.torch._operator import look_up_in_graph
from sparsekv.torch._stored_module import NO_EXPORT, StoredModule
from sparsekv.torch._table import SHARE

Mode: TypeAlias = Literal["sum", "mean", "max"]
_Model = TypeVar("_Model")


def check_mode(mode: str) -> str:
    return choose(mode, "mode", {name: name for name in ("sum", "mean", "max")})


def share(model: _Model) -> _Model:
    """Returns a copy of the model that uses the same stored tables, as for another thread.

    The copy has its own dense parameters and gradients, and so needs its own optimizer.
    """
    return copy.deepcopy(model, {SHARE: True})  # type: ignore[dict-item]


def is_traced(keys: Any) -> bool:
    """Whether a tool other than torch.compile is recording the operations."""
    by_make_fx = torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None
    return (
        by_make_fx or torch._C._get_tracing_state() is not None or isinstance(keys, torch.fx.Proxy)
    )


def _stays_as_pulled(module: StoredModule, keys: Any) -> bool:
    """Whether the module's output is float32 on the CPU, and no pass cache has its rows."""
    like = module._like
    keys_are_here = not isinstance(keys, torch.Tensor) or keys.is_cpu
    is_cached = module._table.gradients.cached is not None
    return like.is_cpu and like.dtype is torch.float32 and keys_are_here and not is_cached


def look_up_all(
    wanted: Sequence[tuple[StoredModule, BagArguments, str | None]],
    show: Any = None,
    click: Any = None,
) -> list[torch.Tensor]:
    """Looks up keys in many modules' tables, with one round trip to each store.

    Each item has a module, the keys or bags, and how to pool them, or None for each key's row.
    """
    compiling = torch.compiler.is_dynamo_compiling()
    exporting = torch.compiler.is_compiling() and is_called_by_export()
    if exporting or (wanted and not compiling and is_traced(wanted[0][1].keys)):
        raise ArgumentError(NO_EXPORT)
    requests = [module._request(arguments, mode) for module, arguments, mode in wanted]
    if compiling:
        outputs = look_up_in_graph(requests, show, click)
    else:
        outputs = look_up(requests, show, click)
    placed = []
    for (module, arguments, _), output in zip(wanted, outputs, strict=True):
        if compiling or not _stays_as_pulled(module, arguments.keys):
            # An output goes to the module's device or, if that is the CPU, to the keys' device.
            follows_keys = module._like.is_cpu and isinstance(arguments.keys, torch.Tensor)
            device = arguments.keys.device if follows_keys else module._like.device
            placed.append(output.to(device, module._like.dtype))
        else:
            placed.append(output)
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
