"""Sends the stored modules' gradients to their stores."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from sparsekv._collectives import all_reduce
from sparsekv._communicator import Communicator
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._native import WriteKind
from sparsekv._rows import Write
from sparsekv._spec import encode_spec
from sparsekv._store import Store
from sparsekv._variables import SparseVariable
from sparsekv.torch._gradients import Gradients
from sparsekv.torch._modules import StoredModule


def add_step(gradients: Gradients, lr: float | None, writes: dict[Store, list[Write]]) -> None:
    """Trains any cached rows, and adds a push of the other gradients to `writes`."""
    if (cached := gradients.resolve().cached) is not None:
        cached.step(lr)
    if (taken := gradients.resolve().take()) is not None:
        variable = gradients.variable
        writes.setdefault(variable.store, []).append(
            Write(WriteKind.push, variable.name, *taken, lr)
        )


def find_gradients(model: torch.nn.Module | Iterable[torch.nn.Module]) -> list[Gradients]:
    """Returns one Gradients for each variable, joining those of the modules that share it."""
    found: dict[SparseVariable, Gradients] = {}
    for root in [model] if isinstance(model, torch.nn.Module) else model:
        if not isinstance(root, torch.nn.Module):
            raise ArgumentTypeError("SparseOptimizer takes the model itself, not its parameters")
        for module in root.modules():
            if isinstance(module, StoredModule):
                for variable, own in module._gradients.items():
                    own.resolve().join(found.setdefault(variable, own.resolve()))
    return list(found.values())


def require_gradients(model: torch.nn.Module | Iterable[torch.nn.Module]) -> list[Gradients]:
    if found := find_gradients(model):
        return found
    raise ArgumentError("the model has no Embedding, EmbeddingBag or collection of sparsekv's")


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _warn_if_several_ranks(group: "dist.ProcessGroup | None") -> None:
    ranks = str(dist.get_world_size(group)) if _distributed() else os.environ.get("WORLD_SIZE")
    if ranks and ranks != "1":
        warnings.warn(
            f"{ranks} ranks train without a Communicator, so their steps are not averaged; create"
            ' the variables on sparsekv.Communicator(kv, mode="sync")',
            stacklevel=1,
        )


class SparseOptimizer(torch.optim.Optimizer):
    """Pushes the gradients of a model's stored variables. The store applies each one's optimizer.

    There is one parameter group for each variable, with its "name" and its "lr", so schedulers
    work. A step clears the gradients. For variables on a Communicator, it also calls
    Communicator.step.

    Args:
        model: A module, or several.
        process_group: The ranks that skip a step together when GradScaler finds an overflow. By
            default all of them, if torch.distributed or a "sync" Communicator is in use.
    """

    def __init__(
        self,
        model: torch.nn.Module | Iterable[torch.nn.Module],
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._gradients = require_gradients(model)
        self._process_group = process_group
        stores = dict.fromkeys(each.variable.store for each in self._gradients)
        self._communicators = [store for store in stores if isinstance(store, Communicator)]
        self._may_warn = len(self._communicators) < len(stores)
        self._first_rates = [each.variable.spec.optimizer.lr for each in self._gradients]
        groups = [
            {"params": [each.new_handle()], "name": each.variable.name, "lr": lr}
            for each, lr in zip(self._gradients, self._first_rates, strict=True)
        ]
        super().__init__(groups, {})
        for each in self._gradients:
            each.claim(self)

    def parameters(self) -> list[torch.Tensor]:
        """Returns a stand-in for each variable, whose `grad` has its distinct keys' gradients.

        To clip all gradients: clip_grad_norm_([*model.parameters(), *sparse.parameters()], 1.0).
        """
        return [group["params"][0] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step on each variable that has gradients, in one write to each store."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._push()
        return loss

    @torch.compiler.disable
    def _push(self) -> None:
        writes: dict[Store, list[Write]] = {}
        for each, group, first_rate in zip(
            self._gradients, self.param_groups, self._first_rates, strict=True
        ):
            # Unless the user or a scheduler has set the rate here, send none. The store then uses
            # the variable's own rate, which configure or a load may have changed.
            untouched = group["lr"] == first_rate and "initial_lr" not in group
            lr = None if untouched else group["lr"]
            add_step(each, lr, writes)
        for store, its_writes in writes.items():
            store._rows.write(its_writes)
        for communicator in self._communicators:
            communicator.step()
        if self._may_warn and any(not isinstance(store, Communicator) for store in writes):
            self._may_warn = False
            _warn_if_several_ranks(self._process_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that no step has used."""
        for each in self._gradients:
            each.resolve().clear()

    def state_dict(self) -> dict[str, Any]:
        """Returns the rates, specs and step counts. save_checkpoint saves the rows."""
        saved = super().state_dict()
        for index, each in enumerate(self._gradients):
            variable = each.variable._store._rows.fetch(each.variable.name)
            cached = each.resolve().cached
            steps = variable.steps + (0 if cached is None else cached.unwritten_steps)
            saved["state"][index] = {"step": steps, "spec": encode_spec(variable.spec)}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the rates, and warns if the store's variables are not those that were saved."""
        names = [group["name"] for group in self.param_groups]
        saved_names = [group.get("name") for group in state_dict["param_groups"]]
        if saved_names != names:
            raise ArgumentError(f"the state is of the variables {saved_names}, not {names}")
        present = self.state_dict()["state"]
        super().load_state_dict({**state_dict, "state": {}})
        for index, saved in state_dict["state"].items():
            if saved != present[index]:
                warnings.warn(
                    f'variable "{names[index]}" was saved as {saved}, and the store has'
                    f" {present[index]}; load_checkpoint restores both halves together",
                    stacklevel=2,
                )

    def _agree_on_overflow(self, found: torch.Tensor) -> None:
        """Shares GradScaler's overflow flag, so that all ranks skip a step and keep one scale."""
        if _distributed():
            on_gpu = "cpu:" not in dist.get_backend_config(self._process_group)
            shared = found.to("cuda" if on_gpu else "cpu")
            dist.all_reduce(shared, dist.ReduceOp.MAX, self._process_group)
            found.copy_(shared)
        else:
            for each in self._communicators:
                if each.mode == "sync" and each.world_size > 1:
                    found.fill_(all_reduce(each._communicator.trainers(), found, "max", None))
        if found.item():
            self.zero_grad()
