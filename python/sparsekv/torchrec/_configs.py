"""Turns TorchRec's table configs into variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparsekv._errors import ArgumentError
from sparsekv._optimizers import Optimizer
from sparsekv._spec import Constant, Initializer, Normal, Uniform
from sparsekv._store import Store
from sparsekv._variables import SparseVariable

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}

# The operators that fill a whole tensor, whose arguments are also their initializer's.
_FILLS: dict[Any, type[Initializer]] = {
    torch.ops.aten.uniform_.default: Uniform,
    torch.ops.aten.normal_.default: Normal,
    torch.ops.aten.fill_.Scalar: Constant,
    torch.ops.aten.zero_.default: Constant,
}


class _FillRecorder(TorchDispatchMode):
    """Notes how a function fills a tensor, and raises if it does anything else."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._aliases = [weight]
        self.initializer: Initializer | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and any(args[0] is each for each in self._aliases):
            if func is torch.ops.aten.detach.default:
                self._aliases.append(func(args[0]))
                return self._aliases[-1]
            if func in _FILLS:
                # PyTorch leaves out the last arguments if they have their default values.
                omitted = [each for each in func._schema.arguments if not each.kwarg_only]
                values = [*args[1:], *(each.default_value for each in omitted[len(args) :])]
                self.initializer = _FILLS[func](*map(float, values))
                return args[0]
        raise NotImplementedError(f"it calls {func}")


def initializer_of(config: Any, advice: str) -> Initializer:
    """Returns the initializer that draws from the same distribution as the config's init_fn.

    TorchRec makes an init_fn from weight_init_min and weight_init_max if it is given none.
    """
    weight = torch.empty(config.num_embeddings, config.embedding_dim, device="meta")
    refusal = (
        f'table "{config.name}": the store gives each row its first value by itself, so init_fn'
        f" must only fill the table with a uniform, normal or constant value. {advice}"
    )
    recorder = _FillRecorder(weight)
    try:
        with recorder:
            config.init_fn(weight)
    except Exception as error:
        raise ArgumentError(refusal) from error
    if recorder.initializer is None:
        raise ArgumentError(refusal)
    return recorder.initializer


def _spec_of(config: Any, optimizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of create_sparse."""
    if isinstance(optimizer, Mapping):
        optimizer = optimizer[config.name]
    spec = {"optimizer": optimizer, **options}
    if "dtype" not in spec:
        if (data_type := config.data_type.name) not in _DTYPES:
            raise ArgumentError(
                f'table "{config.name}": its data_type is {data_type}, and the store has'
                f" {', '.join(_DTYPES)}"
            )
        spec["dtype"] = _DTYPES[data_type]
    if "initializer" not in spec:
        advice = "Give the collection an initializer=, and set any rows with load_state_dict"
        spec["initializer"] = initializer_of(config, advice)
    return spec


def _existing(config: Any, store: Store) -> SparseVariable:
    if config.name not in store:
        raise ArgumentError(
            f'the store has no variable "{config.name}"; to create it, give the collection an'
            " optimizer, such as optimizer=sparsekv.RowwiseAdagrad(lr=0.05)"
        )
    variable = store[config.name]
    if not isinstance(variable, SparseVariable) or variable.spec.dim != config.embedding_dim:
        raise ArgumentError(
            f'the store\'s "{config.name}" is not a table of dim {config.embedding_dim}'
        )
    return variable


def variables_of(
    configs: Sequence[Any],
    store: Store,
    optimizer: Optimizer | Mapping[str, Optimizer] | None,
    options: dict[str, Any],
) -> dict[str, SparseVariable]:
    """Returns each config's variable, by name. Without an optimizer, they must exist."""
    if optimizer is None:
        if options:
            raise ArgumentError(f"{next(iter(options))} is for new variables, so needs optimizer=")
        return {config.name: _existing(config, store) for config in configs}
    names = [config.name for config in configs]
    if isinstance(optimizer, Mapping) and optimizer.keys() != set(names):
        raise ArgumentError(f"optimizer names {list(optimizer)}, and the tables are {names}")
    specs = {config.name: _spec_of(config, optimizer, options) for config in configs}
    # Those that exist come first, so that a conflict with one leaves the store as it was.
    ordered = sorted(configs, key=lambda config: config.name not in store)
    return {c.name: store.create_sparse(c.name, c.embedding_dim, **specs[c.name]) for c in ordered}
