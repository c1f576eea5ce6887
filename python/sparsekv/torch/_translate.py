"""Translates PyTorch's optimizers and embedding modules into sparsekv's, for `distribute`."""

import dataclasses
from typing import Any

import torch
from torch import nn

from sparsekv import _optimizers
from sparsekv._errors import ArgumentError
from sparsekv._variables import SparseVariable
from sparsekv.torch._modules import Embedding, EmbeddingBag, StoredModule

_RULES: dict[type, type[_optimizers.Optimizer]] = {
    torch.optim.SGD: _optimizers.SGD,
    torch.optim.Adagrad: _optimizers.Adagrad,
    torch.optim.Adam: _optimizers.Adam,
    torch.optim.SparseAdam: _optimizers.Adam,
    torch.optim.AdamW: _optimizers.AdamW,
}


def rule_of(kind: type, group: dict[str, Any]) -> _optimizers.Optimizer:
    if kind not in _RULES:
        known = ", ".join(each.__name__ for each in _RULES)
        raise ArgumentError(f"the servers cannot reproduce {kind.__name__}; they have {known}")
    for setting in ("amsgrad", "maximize", "differentiable"):
        if group.get(setting):
            raise ArgumentError(f"the servers cannot reproduce {kind.__name__} with {setting}")
    rule = _optimizers.AdamW if group.get("decoupled_weight_decay") else _RULES[kind]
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


def stored_like(module: Any, variable: SparseVariable, freeze: bool) -> StoredModule:
    options = {"padding_idx": module.padding_idx, "freeze": freeze}
    stored: StoredModule
    if isinstance(module, nn.Embedding):
        stored = Embedding(variable, **options)
    else:
        stored = EmbeddingBag(
            variable, module.mode, include_last_offset=module.include_last_offset, **options
        )
    stored.__dict__["num_embeddings"] = module.num_embeddings
    return stored.to(module.weight.device, module.weight.dtype).train(module.training)
