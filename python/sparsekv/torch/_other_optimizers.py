"""Keeps stored tables out of PyTorch's optimizers, so that Adam(model.parameters()) works.

PyTorch has no hook for the parameters that an optimizer is given. So importing this module wraps
Optimizer.add_param_group, which is the only change that sparsekv makes to PyTorch.
"""

import functools
import weakref
from typing import Any

import torch

from sparsekv._errors import ArgumentError
from sparsekv.torch._table import StoredWeight, Table

_add_param_group = torch.optim.Optimizer.add_param_group


def _check_tables_are_trained(tables: list["weakref.ref[Table]"], optimizer: Any, *_: Any) -> None:
    """Runs before each step of an optimizer that was given these tables."""
    for table in filter(None, (reference() for reference in tables)):
        if table.gradients.any() and table.gradients.optimizer() is None:
            table.check_trainable()
            raise ArgumentError(
                f"{type(optimizer).__name__} cannot train the stored variable"
                f' "{table.variable.name}", and no SparseOptimizer has it. Step'
                " sparsekv.torch.SparseOptimizer(model, dense=optimizer) in its place, or freeze"
                " the table"
            )


@functools.wraps(_add_param_group)
def _add_param_group_without_tables(self: Any, param_group: Any) -> None:
    given = param_group.get("params") if isinstance(param_group, dict) else None
    # PyTorch's own method refuses a set, and a group that has no parameters.
    if given is not None and not isinstance(given, set) and not hasattr(self, "_trains_tables"):
        param_group["params"], tables = [], []
        for item in [given] if isinstance(given, torch.Tensor) else given:
            parameter = item[1] if isinstance(item, tuple) else item
            if isinstance(parameter, StoredWeight):
                tables.append(weakref.ref(parameter.table))
                # PyTorch wants either all groups to have names or none, even an empty one.
                if isinstance(item, tuple):
                    param_group.setdefault("param_names", [])
            else:
                param_group["params"].append(item)
        if tables:
            self.register_step_pre_hook(functools.partial(_check_tables_are_trained, tables))
    _add_param_group(self, param_group)


torch.optim.Optimizer.add_param_group = _add_param_group_without_tables  # type: ignore[method-assign]
