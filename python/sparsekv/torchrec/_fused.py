"""The optimizer that DistributedModelParallel collects from each collection."""

import functools
from typing import Any

import torch
from torch import nn
from torchrec.optim.fused import FusedOptimizer

from sparsekv.torch._optimizer import SparseOptimizer


class _Tables:
    """A SparseOptimizer that is made at its first use.

    DistributedModelParallel asks for every fused optimizer, even if the program never steps it.
    Until this one is used, the dense optimizer can still report that nothing trains the tables.
    """

    def __init__(self, modules: nn.Module) -> None:
        self._modules = modules

    @functools.cached_property
    def optimizer(self) -> SparseOptimizer:
        return SparseOptimizer(self._modules)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)


class KeyedSparseOptimizer(FusedOptimizer):
    """A SparseOptimizer in the form that CombinedOptimizer takes. Rows change in `step`."""

    def __init__(self, modules: nn.ModuleDict) -> None:
        self._tables = _Tables(modules)
        # The keys differ from the weights' names, which the dense optimizer may have too.
        params: dict[str, Any] = {f"sparsekv.{k}": module.weight for k, module in modules.items()}
        # TorchRec files state under a parameter, and calls the state_dict of a value that has one.
        params["sparsekv"] = holder = torch.empty(0)
        super().__init__(params, {holder: {"tables": self._tables}}, [])

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._tables.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        """Ignores the base class's assignment."""

    def step(self, closure: Any = None) -> Any:
        return self._tables.optimizer.step(closure)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._tables.optimizer.zero_grad()
