"""Sends the stored modules' gradients to their stores."""

import dataclasses
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from sparsekv import _caches
from sparsekv._communicator import Communicator
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._native import WriteKind
from sparsekv._rows import Write
from sparsekv._store import Store
from sparsekv._variables import Variable
from sparsekv.torch._entries import Copies, bytes_copied, is_loaded_already
from sparsekv.torch._modules import StoredModule, require_tables
from sparsekv.torch._optimizer_state import (
    Trained,
    load_optimizer_entry,
    optimizer_entry,
    variable_in,
)
from sparsekv.torch._ranks import (
    Gather,
    change_once,
    has_several_ranks,
    sync_ranks,
    torch_ranks,
    torch_world_size,
)
from sparsekv.torch._table import StoredWeight, Table


def settings_of(rule: Any) -> dict[str, Any]:
    """Returns what a parameter group shows of a store's optimizer, besides the rate."""
    names = [field.name for field in dataclasses.fields(rule)]
    return {name: getattr(rule, name) for name in names if name not in ("lr", "weight_bounds")}


def _is_called_by_dcp() -> bool:
    """Whether get_state_dict or set_state_dict of torch.distributed.checkpoint led here."""
    return any(
        frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        for frame, _ in traceback.walk_stack(None)
    )


class TableOptimizer(torch.optim.Optimizer):
    """What SparseOptimizer and the optimizer that `distribute` returns have in common."""

    _trains_tables = True  # Lets add_param_group keep the tables' stand-ins.

    def __init__(self, groups: list[dict[str, Any]], tables: list[Table]) -> None:
        super().__init__(groups, {})
        self._copies = Copies()
        # For each variable, the settings that its group had when the store last agreed with it.
        self._settings: dict[Variable, dict[str, Any]] = {}
        for table in tables:
            if not table.is_private_copy:
                table.gradients.claim(self)

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def _ranks(self) -> Gather | None:
        """Returns the ranks that clip together and skip steps together, if there are several."""
        raise NotImplementedError

    def _dense_parameters(self) -> Iterator[torch.Tensor]:
        return (each for each in self.parameters() if not isinstance(each, StoredWeight))

    def parameters(self) -> list[torch.Tensor]:
        """Returns all that it trains: the tables' `weight`, and any dense parameters."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step on each variable that has gradients, in one write to each store."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def _step(self) -> None:
        raise NotImplementedError

    def _add_step(self, table: Table, lr: float | None, writes: dict[Store, list[Write]]) -> None:
        """Trains any cached rows, and adds a push of the other gradients to `writes`."""
        table.copies.check()
        _caches.write_back_kept(table.variable._store, table.variable.name)
        if (cached := table.gradients.cached) is not None:
            cached.step(lr)
        if (taken := table.gradients.take()) is not None:
            push = Write(WriteKind.push, table.variable.name, *taken, lr)
            writes.setdefault(table.variable.store, []).append(push)

    def _follow_settings(self, variable: Variable, group: dict[str, Any], ranks: Any) -> None:
        """Configures the variable if its group has changed, as OneCycleLR's momentum does."""
        known = self._settings[variable]
        changes = {name: group[name] for name, value in known.items() if group[name] != value}
        if not changes:
            return
        is_cached = any(t.variable == variable and t.gradients.cached for t in self._tables())
        if is_cached or (has_several_ranks(ranks) and sync_ranks(ranks) is None):
            raise ArgumentError(
                f'variable "{variable.name}": its {next(iter(changes))} cannot change in a cached'
                " pass, or while ranks step apart. Give the scheduler cycle_momentum=False"
            )
        rule = variable.spec.optimizer
        wanted = dataclasses.replace(
            rule, **{k: changes[k] for k in settings_of(rule) if k in changes}
        )
        change_once(ranks, "change the optimizer", lambda: variable.configure(optimizer=wanted))
        known.update(changes)

    def _entries(self, trained: dict[int, Trained]) -> dict[int, dict[str, torch.Tensor]]:
        """Returns the variables' part of state_dict()["state"], by the same indexes."""
        self._copies.check()
        entries, used = {}, 0
        for index, each in trained.items():
            entries[index] = optimizer_entry(each, self._copies, used)
            used += bytes_copied(entries[index].values())
        return entries

    def _check_has_entry(self, parameter: torch.Tensor, key: Any, state: Any) -> None:
        """Only set_state_dict gives names as keys. It drops our entries from a flattened state."""
        if isinstance(key, str) and key not in state and parameter.requires_grad:
            raise ArgumentError(
                f"the optimizer's state has nothing for {key}, whose state is in the store. Save"
                " and load it without flatten_optimizer_state_dict=True"
            )

    def _load_entry(self, trained: Trained, entry: Any, group: dict[str, Any], ranks: Any) -> None:
        variable = variable_in(trained)
        if not entry or is_loaded_already(variable, entry.values()):
            return
        if "spec" in entry:
            # The states of 0.1.0 have no columns, so all that can be done is to compare.
            if entry["step"] != (steps := variable._store._rows.fetch(variable.name).steps):
                warnings.warn(
                    f'variable "{variable.name}" was saved after {entry["step"]} steps, and the'
                    f" store's has taken {steps}; load_checkpoint restores both halves together",
                    stacklevel=1,
                )
            return
        # The settings decide which columns there are.
        self._follow_settings(variable, group, ranks)
        change_once(
            ranks, "load the optimizer's state", lambda: load_optimizer_entry(trained, entry)
        )

    def _begin_clipping(self, call: FrameType) -> None:
        """Runs whenever a clipping call asks for a table's gradient."""

    def _needs_every_rank(self, weight: StoredWeight) -> bool:
        """Whether other ranks may have gradients for this table, though this rank has none."""
        if not weight.requires_grad or self._ranks() is None:
            return False
        # Dense parameters that all lack gradients show that there has been no backward pass.
        dense = [each.grad is not None for each in self._dense_parameters()]
        return not dense or any(dense) or any(each.gradients.any() for each in self._tables())

    def _agree_on_overflow(self, found: torch.Tensor) -> None:
        """Shares GradScaler's overflow flag, so that all ranks skip a step and keep one scale."""
        if (ranks := self._ranks()) is not None:
            found.fill_(any(ranks(b"overflow" if found.item() else b"")))
        if found.item():
            for table in self._tables():
                table.gradients.clear(by_user=False)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or pickled; use its state_dict()"
        )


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
        if not isinstance(dense, torch.optim.Optimizer | None) or isinstance(dense, TableOptimizer):
            raise ArgumentTypeError(f"dense must be an optimizer of PyTorch's, not {dense!r}")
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
        if self._groups[0]["lr"] == 0 and _is_called_by_dcp():
            # This step only fills an empty state. It may come in the middle of a load, or on one
            # rank alone, so it leaves the store out.
            if self._dense is not None:
                self._dense.step()
            return
        self._copies.check()
        for table in self._private:
            if table.gradients.any():
                table.check_trainable()
        tables = self._tables()
        for table, group in zip(tables, self._groups, strict=True):
            self._follow_settings(table.variable, group, table.shared_by)
        writes: dict[Store, list[Write]] = {}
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
        count = len(self._modules)
        dense = (
            {"state": {}, "param_groups": []} if self._dense is None else self._dense.state_dict()
        )
        dense = _renumbered(dense, count)
        if not dense["state"] and _is_called_by_dcp():
            # Once any parameter has state, as the tables do, set_state_dict wants it for each.
            dense["state"] = {key: {} for group in dense["param_groups"] for key in group["params"]}
        # As in PyTorch, a frozen table that has never been trained has no state.
        trained: dict[int, Trained] = {
            index: module._view()
            for index, module in enumerate(self._modules)
            if module.weight.requires_grad or module._view().stats().steps
        }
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
            self._check_has_entry(module.weight, group["params"][0], state)
        entries = [state.pop(group["params"][0], None) for group in saved[:count]]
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
