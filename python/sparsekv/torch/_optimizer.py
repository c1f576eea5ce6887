"""Sends the stored modules' gradients to their stores."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from sparsekv._communicator import Communicator
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv.torch._callers import is_called_by_dcp
from sparsekv.torch._modules import require_tables
from sparsekv.torch._optimizer_state import (
    Trained,
)
from sparsekv.torch._ranks import (
    Gather,
    sync_ranks,
    torch_ranks,
    torch_world_size,
)
from sparsekv.torch._stored_module import StoredModule
from sparsekv.torch._table import Table
from sparsekv.torch._table_optimizer import TableOptimizer, Writes, settings_of
from sparsekv.torch._translate import unwrapped


class SparseOptimizer(TableOptimizer):
    """Pushes the gradients of a model's stored variables. The store applies each one's optimizer.

    There is one parameter group for each variable, with its "name", its "lr" and its other
    settings, so schedulers work. A step clears the tables' gradients. For variables on a
    Communicator, it also calls Communicator.step.

    Args:
        model: A module, or several.
        dense: The optimizer of the model's other parameters. This one then steps, zeroes, saves and
            loads both, and its groups follow the variables'.
        process_group: The ranks that clip together, and that skip a step together when GradScaler
            finds an overflow. By default all of them, if torch.distributed or a "sync" Communicator
            is in use.
    """

    def __init__(
        self,
        model: torch.nn.Module | Iterable[torch.nn.Module],
        *,
        dense: torch.optim.Optimizer | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if dense is not None:
            dense = _check_dense(dense)
        found = require_tables(model)
        # A deep copy inside a model, such as a teacher, is an error only once it has gradients.
        self._private = [module._table for module in found if module._table.is_private_copy]
        self._modules: list[StoredModule] = [m for m in found if not m._table.is_private_copy]
        if not self._modules:
            self._private[0].check_trainable()
        self._process_group = process_group
        stores = dict.fromkeys(module.variable.store for module in self._modules)
        self._communicators = [store for store in stores if isinstance(store, Communicator)]
        self._may_warn = len(self._communicators) < len(stores)

        rules = [module.variable.spec.optimizer for module in self._modules]
        self._first_rates = [rule.lr for rule in rules]
        groups = [
            {"params": [module.weight], "name": module.variable.name, "lr": rule.lr}
            | settings_of(rule)
            for module, rule in zip(self._modules, rules, strict=True)
        ]
        self._dense: torch.optim.Optimizer | None = None
        super().__init__(groups, self._tables())
        self._dense = dense
        self._settings = {
            m.variable: settings_of(r) for m, r in zip(self._modules, rules, strict=True)
        }
        # OneCycleLR looks here for the kind of momentum, and then expects it in every group.
        self.defaults = {**groups[0], "params": None} if dense is None else dense.defaults
        self.defaults = {k: v for k, v in self.defaults.items() if k not in ("params", "name")}
        for group in groups:
            for name in self.defaults.keys() & {"betas", "momentum"}:
                group.setdefault(name, self.defaults[name])
            if dense is not None and "param_names" in dense.param_groups[0]:
                group["param_names"] = [group["name"]]

    # These are properties, since loading a state gives the dense optimizer new ones.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The variables' groups, and then the dense optimizer's."""
        return self._groups if self._dense is None else self._groups + self._dense.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups[: len(self._modules)]
        if self._dense is not None:
            self._dense.param_groups = groups[len(self._modules) :]

    @property
    def state(self) -> Any:
        """The dense optimizer's state. The variables' state is in the store."""
        return self._no_state if self._dense is None else self._dense.state

    @state.setter
    def state(self, state: Any) -> None:
        if self._dense is None:
            self._no_state = state
        else:
            self._dense.state = state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group to the dense optimizer."""
        if len(self._groups) < len(self._modules):
            super().add_param_group(param_group)
        elif self._dense is None:
            raise ArgumentError("only a SparseOptimizer with a dense optimizer takes more groups")
        else:
            self._dense.add_param_group(param_group)

    def _tables(self) -> list[Table]:
        return [module._table for module in self._modules]

    def _ranks(self) -> Gather | None:
        in_step = (sync_ranks(each) for each in self._communicators)
        return torch_ranks(self._process_group) or next(filter(None, in_step), None)

    @torch.compiler.disable
    def _step(self) -> None:
        if self._groups[0]["lr"] == 0 and is_called_by_dcp():
            # This step only fills an empty state. It may come in the middle of a load, or on one
            # rank alone, so it leaves the store out.
            if self._dense is not None:
                self._dense.step()
            return
        self._copies.check()
        self._copies.steps += 1
        for table in self._private:
            if table.gradients.any():
                table.check_trainable()
        tables = self._tables()
        for table, group in zip(tables, self._groups, strict=True):
            self._follow_settings(table.variable, group, table.shared_by)
        writes: Writes = {}
        for table, group, first_rate in zip(tables, self._groups, self._first_rates, strict=True):
            # Unless the user or a scheduler has set the rate here, send none. The store then uses
            # the variable's own rate, which configure or a load may have changed.
            untouched = group["lr"] == first_rate and "initial_lr" not in group
            self._add_step(table, None if untouched else group["lr"], writes)
        for store, its_writes in writes.items():
            store._rows.write(its_writes)
        for communicator in self._communicators:
            communicator.step()
        if self._dense is not None:
            self._dense.step()
        if self._may_warn and any(not isinstance(store, Communicator) for store in writes):
            self._may_warn = False
            self._warn_if_several_ranks()

    def _warn_if_several_ranks(self) -> None:
        ranks = str(torch_world_size(self._process_group) or os.environ.get("WORLD_SIZE", 1))
        if ranks not in ("", "1"):
            warnings.warn(
                f"{ranks} ranks train without a Communicator, so their steps are not averaged;"
                ' create the variables on sparsekv.Communicator(kv, mode="sync")',
                stacklevel=1,
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that no step has used."""
        for table in self._tables():
            table.gradients.clear()
        if self._dense is not None:
            self._dense.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Returns the groups' settings, and a copy of the variables' optimizer state."""
        for module, group in zip(self._modules, self._groups, strict=True):
            # Otherwise loading the state would undo an earlier configure.
            for name, old in self._reread_settings(module.variable).items():
                if group[name] == old:
                    group[name] = self._settings[module.variable][name]
        count = len(self._modules)
        dense = (
            {"state": {}, "param_groups": []} if self._dense is None else self._dense.state_dict()
        )
        dense = _renumbered(dense, count)
        if not dense["state"] and is_called_by_dcp():
            # Once any parameter has state, as the tables do, set_state_dict wants it for each.
            dense["state"] = {key: {} for group in dense["param_groups"] for key in group["params"]}
        trained: dict[int, Trained] = {i: module._view() for i, module in enumerate(self._modules)}
        groups = [group | {"params": [index]} for index, group in enumerate(self._groups)]
        return dense | {
            "state": self._entries(trained) | dense["state"],
            "param_groups": groups + dense["param_groups"],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the groups' settings and the optimizer state, and keeps the weights."""
        count, saved = len(self._modules), state_dict["param_groups"]
        if len(saved) != len(self.param_groups) or any("name" not in g for g in saved[:count]):
            raise ArgumentError(
                f"the state has the groups {[group.get('name', 'dense') for group in saved]}, not"
                f" {[group.get('name', 'dense') for group in self.param_groups]}"
            )
        names, saved_names = (
            [g["name"] for g in groups[:count]] for groups in (self._groups, saved)
        )
        if names != saved_names and set(names) & set(saved_names):
            raise ArgumentError(f"the state is of the variables {saved_names}, not {names}")
        # The state's keys are usually indexes, but torch.distributed.checkpoint uses names.
        state = {k: v for k, v in state_dict["state"].items() if not isinstance(v, dict) or v}
        for module, group in zip(self._modules, saved, strict=False):
            self.state.pop(module.weight, None)  # A look into the defaultdict may have added it.
            self._check_entry(module.weight, module.variable, group["params"][0], state, group)
        entries = [state.pop(group["params"][0], {}) for group in saved[:count]]
        if self._dense is not None:
            self._dense.load_state_dict(
                state_dict | {"state": state, "param_groups": saved[count:]}
            )
        self._copies.forget()
        for module, group, saved_group, entry in zip(
            self._modules, self._groups, saved, entries, strict=False
        ):
            group.update({k: v for k, v in saved_group.items() if k not in ("params", "name")})
            self._load_entry(module._view(), entry, group, module._table.shared_by)


def _check_dense(given: Any) -> torch.optim.Optimizer:
    """Returns the optimizer itself, if it is inside one of TorchRec's wrappers."""
    dense, *others = unwrapped([given])
    if others or not isinstance(dense, torch.optim.Optimizer) or isinstance(dense, TableOptimizer):
        raise ArgumentTypeError(f"dense must be one optimizer of PyTorch's, not {given!r}")
    if isinstance(dense, torch.optim.LBFGS):
        raise ArgumentError("LBFGS takes many backward passes in a step, and the store takes one")
    return dense


def _renumbered(state_dict: dict[str, Any], first: int) -> dict[str, Any]:
    """Returns an optimizer's state_dict with its parameters numbered from `first`, not from 0."""

    def shifted(key: Any) -> Any:
        return key + first if isinstance(key, int) else key

    return state_dict | {
        "state": {shifted(key): value for key, value in state_dict["state"].items()},
        "param_groups": [
            group | {"params": [shifted(key) for key in group["params"]]}
            for group in state_dict["param_groups"]
        ],
    }
