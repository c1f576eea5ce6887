"""The base of the optimizers whose variables the store trains."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias

import torch

from sparsekv import _caches
from sparsekv._errors import ArgumentError
from sparsekv._native import WriteKind
from sparsekv._rows import PlannedWrite, Write
from sparsekv._store import Store
from sparsekv._variables import Variable
from sparsekv.torch._entries import Copies, bytes_copied, is_loaded_already
from sparsekv.torch._optimizer_state import (
    Trained,
    check_entry_fits,
    load_optimizer_entry,
    optimizer_entry,
    variable_in,
)
from sparsekv.torch._ranks import (
    Gather,
    change_once,
    has_several_ranks,
    sync_ranks,
)
from sparsekv.torch._table import StoredWeight, Table

Writes: TypeAlias = dict[Store, list[Write | PlannedWrite]]


def settings_of(rule: Any) -> dict[str, Any]:
    """Returns what a parameter group shows of a store's optimizer, besides the rate."""
    names = [field.name for field in dataclasses.fields(rule)]
    return {name: getattr(rule, name) for name in names if name not in ("lr", "weight_bounds")}


def _with_settings(rule: Any, settings: dict[str, Any]) -> Any:
    """Returns the rule with those of these settings that it has."""
    return dataclasses.replace(rule, **{k: settings[k] for k in settings_of(rule) if k in settings})


def _steps_of(variable: Variable) -> int:
    _caches.write_back(variable._store, variable.name)
    return variable._store._rows.fetch(variable.name).steps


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

    def _add_step(self, table: Table, lr: float | None, writes: Writes) -> None:
        """Trains any cached rows, and adds a push of the other gradients to `writes`."""
        table.copies.check()
        table.copies.steps += 1
        store, name = table.variable.store, table.variable._name
        _caches.write_back_kept(store, name)
        if (cached := table.gradients.cached) is not None:
            cached.step(lr)
        if isinstance(taken := table.gradients.take(), tuple):
            writes.setdefault(store, []).append(Write(WriteKind.push, name, *taken, lr))
        elif taken is not None:
            writes.setdefault(store, []).append(PlannedWrite(name, taken, lr))

    def _follow_settings(self, variable: Variable, group: dict[str, Any], ranks: Any) -> None:
        """Configures the variable if its group has changed, as OneCycleLR's momentum does."""
        known = self._settings[variable]
        if known.items() <= group.items():
            return
        changes = {name: group[name] for name, value in known.items() if group[name] != value}
        is_cached = any(t.variable == variable and t.gradients.cached for t in self._tables())
        if is_cached or (has_several_ranks(ranks) and sync_ranks(ranks) is None):
            raise ArgumentError(
                f'variable "{variable.name}": its {next(iter(changes))} cannot change in a cached'
                " pass, or while ranks step apart. Give the scheduler cycle_momentum=False"
            )
        wanted = _with_settings(variable.spec.optimizer, changes)
        change_once(ranks, "change the optimizer", lambda: variable.configure(optimizer=wanted))
        known.update(changes)

    def _is_real(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter is the model's, and so has an index in state_dict()."""
        return True

    def _entries(self, trained: dict[int, Trained]) -> dict[int, dict[str, torch.Tensor]]:
        """Returns the variables' part of state_dict()["state"], by the same indexes."""
        self._copies.check()
        entries, used = {}, 0
        parameters = [each for each in self.parameters() if self._is_real(each)]
        for index, each in trained.items():
            # As in PyTorch, a frozen parameter that has never been trained has no state.
            if not parameters[index].requires_grad and not _steps_of(variable_in(each)):
                continue
            entries[index] = optimizer_entry(each, self._copies, used)
            used += bytes_copied(entries[index].values())
        return entries

    def _reread_settings(self, variable: Variable) -> dict[str, Any]:
        """Takes in what configure or a load has changed, and returns the old values."""
        known, present = self._settings[variable], settings_of(variable.spec.optimizer)
        self._settings[variable] = {name: present.get(name, old) for name, old in known.items()}
        return known

    def _check_entry(
        self, parameter: torch.Tensor, variable: Variable, key: Any, state: Any, group: Any
    ) -> None:
        """Checks a parameter's entry and its saved group, before anything is loaded."""
        entry = state.get(key)
        if entry and "spec" not in entry and not is_loaded_already(variable, entry.values()):
            spec = variable.spec
            spec = dataclasses.replace(spec, optimizer=_with_settings(spec.optimizer, group))
            check_entry_fits(variable.name, spec, entry)
        # Only set_state_dict gives names as keys. It drops our entries from a flattened state.
        if isinstance(key, str) and not entry and parameter.requires_grad:
            raise ArgumentError(
                f"the optimizer's state has nothing for {key}, whose state is in the store. Save"
                " and load it without flatten_optimizer_state_dict=True"
            )

    def _load_entry(self, trained: Trained, entry: Any, group: dict[str, Any], ranks: Any) -> None:
        variable = variable_in(trained)
        self._reread_settings(variable)
        if entry is None or is_loaded_already(variable, entry.values()):
            return
        if "spec" in entry:
            # The states of 0.1.0 have no columns, so all that can be done is to compare.
            if entry["step"] != (steps := _steps_of(variable)):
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
