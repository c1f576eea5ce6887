"""Translates PyTorch's optimizers and embedding modules into sparsekv's, for `distribute`."""

import dataclasses
import importlib
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sparsekv import _optimizers
from sparsekv._errors import ArgumentError
from sparsekv._spec import Initializer, Normal
from sparsekv._variables import SparseVariable
from sparsekv.torch._modules import Embedding, EmbeddingBag
from sparsekv.torch._table import StoredWeight, Table

_RULES: dict[type, type[_optimizers.Optimizer]] = {
    torch.optim.SGD: _optimizers.SGD,
    torch.optim.Adagrad: _optimizers.Adagrad,
    torch.optim.Adam: _optimizers.Adam,
    torch.optim.SparseAdam: _optimizers.Adam,
    torch.optim.AdamW: _optimizers.AdamW,
}


def rule_of(kind: type, group: dict[str, Any]) -> _optimizers.Optimizer:
    rules = dict(_RULES)
    if (torchrec := sys.modules.get("torchrec.optim.rowwise_adagrad")) is not None:
        rules[torchrec.RowWiseAdagrad] = _optimizers.RowwiseAdagrad
    if kind not in rules:
        known = ", ".join(each.__name__ for each in rules)
        raise ArgumentError(f"the servers cannot reproduce {kind.__name__}; they have {known}")
    for setting in ("amsgrad", "maximize", "differentiable"):
        if group.get(setting):
            raise ArgumentError(f"the servers cannot reproduce {kind.__name__} with {setting}")
    rule = _optimizers.AdamW if group.get("decoupled_weight_decay") else rules[kind]
    given = {each.name: group[each.name] for each in dataclasses.fields(rule) if each.name in group}
    return rule(**given | {"lr": float(group["lr"])})


def moves_unused_rows(rule: _optimizers.Optimizer) -> bool:
    """Whether PyTorch, given a dense gradient, changes rows that a batch did not use."""
    return any(getattr(rule, name, 0) for name in ("momentum", "weight_decay", "betas"))


def find_tables(model: nn.Module) -> dict[nn.Parameter, list[nn.Module]]:
    """Maps each embedding table of the model to the modules that use it.

    A weight counts only if every user is a plain nn.Embedding or nn.EmbeddingBag. One that is tied
    to another layer stays dense.
    """
    users: dict[nn.Parameter, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, []).append(module)
    plain = nn.Embedding, nn.EmbeddingBag
    return {p: ms for p, ms in users.items() if all(type(m) in plain and m.weight is p for m in ms)}


def check_embedding(name: str, module: Any) -> None:
    for setting in ("max_norm", "scale_grad_by_freq"):
        if getattr(module, setting):
            raise ArgumentError(f"{name}: a stored embedding cannot reproduce {setting}")
    if module.weight._backward_hooks or module.weight._post_accumulate_grad_hooks:
        raise ArgumentError(
            f"{name} has a hook, which a stored table cannot run, since it has no gradient of that"
            " shape. Remove it, or register it on the embedding's output from a forward hook"
        )


def torchrec_support() -> Any:
    """Returns sparsekv's code for TorchRec's collections, or None if the program has none."""
    # Imported by name, since it builds on this package and needs TorchRec, which is optional.
    in_use = sys.modules.get("torchrec") is not None
    return importlib.import_module("sparsekv.torchrec._convert") if in_use else None


def unwrapped(optimizers: Iterable[Any]) -> list[Any]:
    """Replaces TorchRec's KeyedOptimizerWrapper and CombinedOptimizer with what they wrap."""
    if (torchrec := torchrec_support()) is None:
        return list(optimizers)
    return [inner for each in optimizers for inner in torchrec.optimizers_in(each)]


def initializers_of(
    model: nn.Module, tables: dict[nn.Parameter, list[nn.Module]]
) -> dict[nn.Parameter, Initializer]:
    """Returns how each table would have started, had it not been on the meta device."""
    initializers: dict[nn.Parameter, Initializer] = dict.fromkeys(tables, Normal())
    if (torchrec := torchrec_support()) is not None:
        initializers |= {p: v for p, v in torchrec.initializers_of(model).items() if p in tables}
    return initializers


def _swap_all(pairs: dict[nn.Parameter, StoredWeight]) -> None:
    """Swaps the contents of each pair of tensors, or of none."""
    swapped = []
    try:
        for pair in pairs.items():
            with torch._C.DisableTorchFunctionSubclass():
                torch.utils.swap_tensors(*pair)
            swapped.append(pair)
    except RuntimeError as error:
        with torch._C.DisableTorchFunctionSubclass():
            for pair in swapped:
                torch.utils.swap_tensors(*pair)
        name = list(pairs.values())[len(swapped)].table.variable.name
        raise ArgumentError(
            f"{name} is still in use, by a view of it, a graph that has had no backward pass, or"
            " torch.compile. Call distribute before those, now with resume=False"
        ) from error


def convert(
    model: nn.Module,
    tables: dict[nn.Parameter, list[nn.Module]],
    variables: dict[nn.Parameter, SparseVariable],
    frozen: set[nn.Parameter],
    ranks: Any,
) -> None:
    """Turns embedding modules and their weights into stored ones.

    The objects stay the same, so hooks and references that were taken earlier go on working.
    """
    devices = (each.device for each in model.parameters() if not each.is_meta)
    real_device = next(devices, torch.device("cpu"))
    weights = {}
    for parameter, variable in variables.items():
        table = Table(variable, len(parameter))
        device = real_device if parameter.is_meta else parameter.device
        table.placement = torch.empty(0, dtype=parameter.dtype, device=device)
        table.shared_by = ranks
        weights[parameter] = StoredWeight.of(table)
    _swap_all(weights)
    for weight, modules in tables.items():
        for module in modules:
            module.__class__ = Embedding if isinstance(module, nn.Embedding) else EmbeddingBag
            module._start(weight, module.padding_idx, "init", weight in frozen)  # type: ignore[operator]
    if (torchrec := torchrec_support()) is not None:
        torchrec.convert_collections(model)
