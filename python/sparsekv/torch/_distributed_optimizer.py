"""The optimizer that `distribute` returns, whose dense parameters are variables too."""

import dataclasses
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from sparsekv._collectives import LONGEST_TIMEOUT
from sparsekv._communicator import Communicator
from sparsekv._errors import ArgumentError
from sparsekv._native import WriteKind
from sparsekv._optimizers import Optimizer
from sparsekv._rows import WEIGHTS, Write
from sparsekv._variables import DenseVariable, SparseVariable, Variable
from sparsekv.torch import _translate
from sparsekv.torch._model_state import set_dense
from sparsekv.torch._optimizer_state import Trained, variable_in
from sparsekv.torch._ranks import Gather, change_once, sync_ranks
from sparsekv.torch._stored_module import StoredModule
from sparsekv.torch._table import StoredWeight, Table
from sparsekv.torch._table_optimizer import TableOptimizer, Writes, settings_of


@dataclasses.dataclass
class Group:
    """A parameter group. `settings` is the user's optimizer's dict, which schedulers change."""

    settings: dict[str, Any]
    source: torch.optim.Optimizer
    rule: Optimizer

    def rate(self) -> float:
        """Also checks that the servers can reproduce the present settings."""
        return _translate.rule_of(type(self.source), self.settings).lr


class LoadHook:
    """Runs after a module's load_state_dict. Copies and pickles of the module get an idle one."""

    def __init__(self, optimizer: "DistributedOptimizer | None" = None) -> None:
        self._optimizer = optimizer

    def __call__(self, module: nn.Module, incompatible_keys: Any) -> None:
        if self._optimizer is not None:
            self._optimizer._send_loaded(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadHook, ()


class DistributedOptimizer(TableOptimizer):
    """What `distribute` returns. A step pushes every gradient, then pulls the dense parameters.

    Its parameter groups are the old optimizer's, so schedulers work. Its state is in the store.
    """

    def __init__(
        self,
        model: nn.Module,
        communicator: Communicator,
        groups: list[Group],
        dense: dict[nn.Parameter, str],
    ) -> None:
        self.communicator = communicator
        self._owners = {p: group for group in groups for p in group.settings["params"]}
        self._dense = {p: DenseVariable(communicator, name) for p, name in dense.items()}
        self._modules: dict[torch.Tensor, StoredModule] = {}
        for module in model.modules():
            if isinstance(module, StoredModule) and module.weight in self._owners:
                self._modules.setdefault(module.weight, module)
            if any(parameter in self._dense for parameter in module.parameters(recurse=False)):
                module.register_load_state_dict_post_hook(LoadHook(self))
        # We learn of GradScaler's overflow check only through a table's stand-in. So if ranks must
        # agree on it and no table is trained, we add one for a variable that does not exist.
        self._spare: list[Table] = []
        if self._ranks() is not None and not any(w.requires_grad for w in self._modules):
            self._spare = [Table(SparseVariable(communicator, "none"), None)]
            groups[0].settings["params"].append(StoredWeight.of(self._spare[0]))
        super().__init__([group.settings for group in groups], self._tables() + self._spare)
        for module in model.modules():
            # Even a frozen table tells us when its model's gradients are clipped.
            if isinstance(module, StoredModule) and module._table.shared_by is communicator:
                module._table.gradients.claim(self)
        self._groups, self.defaults = groups, groups[0].source.defaults
        for parameter, trained in self._trained().items():
            group = self._owners[parameter]
            shown = settings_of(group.rule).keys() & group.settings.keys()
            self._settings[variable_in(trained)] = {name: group.settings[name] for name in shown}
            # torch.distributed.checkpoint would take a step to fill a state that is empty.
            self.state[parameter] = {}
        self._clipping: FrameType | None = None
        self._pull()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused, since the store would not know the parameters."""
        if hasattr(self, "_groups"):
            raise ArgumentError("give the optimizer all of its parameters before distribute")
        super().add_param_group(param_group)

    def _trained(self) -> dict[torch.Tensor, Trained]:
        views = [(weight, module._view()) for weight, module in self._modules.items()]
        return dict([*self._dense.items(), *views])

    def _tables(self) -> list[Table]:
        return [module._table for module in self._modules.values()]

    def _ranks(self) -> Gather | None:
        return sync_ranks(self.communicator)

    def _dense_parameters(self) -> Iterator[torch.Tensor]:
        return iter(self._dense)

    def _needs_every_rank(self, weight: StoredWeight) -> bool:
        return (weight.requires_grad or weight.table in self._spare) and self._ranks() is not None

    def _agree_on_overflow(self, found: torch.Tensor) -> None:
        if not all(p.grad.to_dense().isfinite().all() for p in self._dense if p.grad is not None):
            found.fill_(1)
        super()._agree_on_overflow(found)

    def _begin_clipping(self, call: FrameType) -> None:
        """Averages the dense gradients, as DDP would have, so that all ranks clip alike."""
        if call is self._clipping or (ranks := self._ranks()) is None:
            return
        self._clipping = call
        gradients = [p.grad for p in self._dense]
        has_gradient = bytes(each is not None for each in gradients)
        values = [g.float().cpu().numpy().tobytes() for g in gradients if g is not None]
        gathered = ranks(b"".join([has_gradient, *values]))
        for place, variable in enumerate(self._dense.values()):
            # The clipping call may already have passed over a parameter that had no gradient.
            if len({data[place] for data in gathered}) > 1:
                raise ArgumentError(
                    f"{variable.name} has a gradient on only some ranks, so they cannot clip alike;"
                    " use it in every rank's loss, if need be with a factor of 0"
                )
        parts = [np.frombuffer(data[len(gradients) :], np.float32) for data in gathered]
        mean = torch.from_numpy(np.sum(parts, axis=0) / np.float32(len(parts)))
        present = [each for each in gradients if each is not None]
        for gradient, part in zip(present, mean.split([g.numel() for g in present]), strict=True):
            # In place, since the call may already hold the tensor.
            gradient.copy_(part.view(gradient.shape))

    @torch.compiler.disable
    def _step(self) -> None:
        self._clipping = None
        self._copies.check()
        self._copies.steps += 1
        for parameter, variable in self._dense.items():
            if not parameter.equal(self._pulled[parameter].to(parameter)):
                raise ArgumentError(
                    f"{variable.name} was changed here, which the step would undo; change it with"
                    " load_state_dict, or assign the store's variable and call synchronize()"
                )
        rates = {id(group): group.rate() for group in self._groups}
        for group in self._groups:
            # Otherwise a scheduler made for the old optimizer warns that it has never stepped.
            group.source.__dict__["_opt_called"] = True
        variables: dict[torch.Tensor, Variable] = {w: m.variable for w, m in self._modules.items()}
        for trained, each in (variables | self._dense).items():
            self._follow_settings(each, self._owners[trained].settings, self.communicator)

        writes: Writes = {self.communicator: []}
        for parameter, variable in self._dense.items():
            if parameter.grad is not None:
                columns = {WEIGHTS: parameter.grad.to_dense()}
                rate = rates[id(self._owners[parameter])]
                writes[self.communicator].append(
                    Write(WriteKind.push, variable.name, None, columns, rate)
                )
        for weight, module in self._modules.items():
            self._add_step(module._table, rates[id(self._owners[weight])], writes)
        for store, its_writes in writes.items():
            store._rows.write(its_writes)
        self.communicator.step()
        self._pull()

    def _pull(self) -> None:
        # Each dense parameter's version counter and value, as of the last pull.
        self._versions: dict[torch.Tensor, int] = {}
        self._pulled: dict[torch.Tensor, torch.Tensor] = {}
        self._pull_into(list(self._dense))

    @torch.no_grad()
    def _pull_into(self, parameters: list[nn.Parameter]) -> None:
        values = self.communicator.pull({self._dense[each].name: None for each in parameters})
        for parameter, value in zip(parameters, values.values(), strict=True):
            self._pulled[parameter] = torch.from_numpy(value)
            parameter.copy_(self._pulled[parameter])
            self._versions[parameter] = parameter._version

    def _send_loaded(self, module: nn.Module) -> None:
        """Gives the store the parameters that load_state_dict has just set in the module."""
        own = [each for each in module.parameters(recurse=False) if each in self._dense]
        if loaded := [each for each in own if each._version != self._versions[each]]:
            change_once(
                self.communicator,
                "load the model's state",
                lambda: [set_dense(self._dense[each], each) for each in loaded],  # type: ignore[func-returns-value]
            )
            self._pull_into(loaded)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients."""
        self._clipping = None
        for table in self._tables():
            table.gradients.clear()
        for parameter in self._dense:
            if parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.zero_()

    def synchronize(self) -> None:
        """Gives all ranks the same model, as before an evaluation or a save. Each must call it."""
        self.communicator.flush()
        self.communicator.barrier(timeout=LONGEST_TIMEOUT)
        self._pull()
        self.communicator.barrier()

    def close(self) -> None:
        """Sends what is left, and lets the other ranks go on alone. The model can still predict."""
        self.communicator.stop()
        self._pull()

    def _is_real(self, parameter: torch.Tensor) -> bool:
        return parameter in self._owners

    def _real_parameters(self, group: dict[str, Any]) -> list[torch.Tensor]:
        return [each for each in group["params"] if self._is_real(each)]

    def state_dict(self) -> dict[str, Any]:
        """Returns the groups' settings and a copy of the state, laid out as the old optimizer's."""
        trained = self._trained()
        order = [each for group in self.param_groups for each in self._real_parameters(group)]
        indexes = {parameter: index for index, parameter in enumerate(order)}
        return {
            "state": self._entries({indexes[p]: trained[p] for p in order}),
            "param_groups": [
                group | {"params": [indexes[each] for each in self._real_parameters(group)]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the settings and the state, and pulls the dense parameters."""
        saved_groups, trained = state_dict["param_groups"], self._trained()
        sizes = [len(self._real_parameters(group)) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        if len(sizes) != len(saved_sizes) or (state_dict["state"] and sizes != saved_sizes):
            raise ArgumentError(f"the state has groups of {saved_sizes} parameters, not of {sizes}")
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            for parameter, key in zip(self._real_parameters(group), saved["params"], strict=False):
                variable = variable_in(trained[parameter])
                self._check_entry(parameter, variable, key, state_dict["state"], saved)
        self._copies.forget()
        # A state of 0.1.0 has no entries, and goes with the variables of its checkpoint.
        absent: dict[str, Any] | None = {} if state_dict["state"] else None
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            group.update({k: v for k, v in saved.items() if k != "params"})
            for parameter, key in zip(self._real_parameters(group), saved["params"], strict=False):
                entry = state_dict["state"].get(key, absent)
                self._load_entry(trained[parameter], entry, group, self.communicator)
        # load_checkpoint may have changed the dense variables. But torch.distributed.checkpoint
        # loads into the parameters themselves, and those values await the model's load_state_dict.
        self._pull_into([each for each in self._dense if not self._was_changed_here(each)])

    def _was_changed_here(self, parameter: nn.Parameter) -> bool:
        return parameter._version != self._versions[parameter] and not parameter.equal(
            torch.from_numpy(self._dense[parameter].pull()).to(parameter)
        )
