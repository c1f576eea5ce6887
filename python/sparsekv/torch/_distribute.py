"""Turns an ordinary model and its optimizer into distributed ones."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from sparsekv._collectives import LONGEST_TIMEOUT
from sparsekv._communicator import Communicator, Mode
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._native import WriteKind
from sparsekv._optimizers import Optimizer
from sparsekv._rows import WEIGHTS, Write
from sparsekv._store import DEFAULT_OPTIMIZER, Store
from sparsekv._variables import SparseVariable, assign_matrix
from sparsekv.torch import _translate
from sparsekv.torch._gradients import Gradients
from sparsekv.torch._optimizer import SparseOptimizer, add_step, find_gradients

_BROADCAST_BYTES = 1 << 20
# Rank 0 may take long to send large tables. A long timeout does not hide its death.
_SETUP_SECONDS = LONGEST_TIMEOUT


@dataclasses.dataclass
class _Group:
    """A parameter group. `settings` is the user's optimizer's dict, which schedulers change."""

    settings: dict[str, Any]
    source: torch.optim.Optimizer
    rule: Optimizer

    def rate(self) -> float:
        now = _translate.rule_of(type(self.source), self.settings)
        if dataclasses.replace(now, lr=self.rule.lr) != self.rule:
            raise ArgumentError(
                f"only the rate may change in training, and {self.rule} became {now}"
            )
        return now.lr


class DistributedOptimizer(SparseOptimizer):
    """What `distribute` returns. A step pushes every gradient, then pulls the dense parameters.

    Its parameter groups are the old optimizer's, so schedulers work. Its state is in the store.
    """

    def __init__(
        self,
        model: nn.Module,
        communicator: Communicator,
        groups: list[_Group],
        owners: dict[nn.Parameter, _Group],
        dense: dict[str, nn.Parameter],
        tables: dict[SparseVariable, nn.Parameter],
    ) -> None:
        self.communicator = communicator
        self._communicators, self._process_group = [communicator], None
        self._gradients = [g for g in find_gradients(model) if tables.get(g.variable) in owners]
        self._table_groups = [owners[tables[each.variable]] for each in self._gradients]
        self._dense = {name: (parameter, owners[parameter]) for name, parameter in dense.items()}
        handles = {tables[each.variable]: each.new_handle() for each in self._gradients}
        for group in groups:
            group.settings["params"] = [handles.get(p, p) for p in group.settings["params"]]
        # We learn of GradScaler's overflow check only through a table's stand-in parameter. So a
        # model without tables gets a stand-in for a variable that does not exist.
        self._spare = [] if handles else [Gradients(SparseVariable(communicator, "none"))]
        groups[0].settings["params"] += [each.new_handle() for each in self._spare]
        torch.optim.Optimizer.__init__(self, [group.settings for group in groups], {})
        self._groups = groups
        for each in self._gradients + self._spare:
            each.claim(self)
        self._pull()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused, since the store would not know the parameters."""
        if hasattr(self, "_groups"):
            raise ArgumentError("give the optimizer all of its parameters before distribute")
        super().add_param_group(param_group)

    def _agree_on_overflow(self, found: torch.Tensor) -> None:
        dense = [p.grad for p, _ in self._dense.values() if p.grad is not None]
        if not all(gradient.to_dense().isfinite().all() for gradient in dense):
            found.fill_(1)
        super()._agree_on_overflow(found)

    def parameters(self) -> list[torch.Tensor]:
        """Returns the dense parameters and a stand-in for each table, for clip_grad_norm_."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @torch.compiler.disable
    def _push(self) -> None:
        for name, (parameter, _) in self._dense.items():
            if parameter._version != self._versions[name]:
                raise ArgumentError(
                    f"{name} was changed here, which the step would undo; assign the store's"
                    " variable, and call synchronize()"
                )
        for group in self._groups:
            # Otherwise a scheduler made for the old optimizer warns that it has never stepped.
            group.source.__dict__["_opt_called"] = True
        writes: dict[Store, list[Write]] = {self.communicator: []}
        for name, (parameter, group) in self._dense.items():
            if parameter.grad is not None:
                columns = {WEIGHTS: parameter.grad.to_dense()}
                writes[self.communicator].append(
                    Write(WriteKind.push, name, None, columns, group.rate())
                )
        for each, group in zip(self._gradients, self._table_groups, strict=True):
            add_step(each, group.rate(), writes)
        for store, its_writes in writes.items():
            store._rows.write(its_writes)
        self.communicator.step()
        self._pull()

    @torch.no_grad()
    def _pull(self) -> None:
        for name, value in self.communicator.pull(dict.fromkeys(self._dense)).items():
            self._dense[name][0].copy_(torch.from_numpy(value))
        self._versions = {name: parameter._version for name, (parameter, _) in self._dense.items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients."""
        super().zero_grad()
        for parameter, _ in self._dense.values():
            if parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.zero_()

    def synchronize(self) -> None:
        """Gives all ranks the same model, as before an evaluation or a save. Each must call it."""
        self.communicator.flush()
        self.communicator.barrier(timeout=_SETUP_SECONDS)
        self._pull()
        self.communicator.barrier()

    def close(self) -> None:
        """Sends what is left, and lets the other ranks go on alone. The model can still predict."""
        self.communicator.stop()
        self._pull()

    def state_dict(self) -> dict[str, Any]:
        """Returns the rates. The optimizer's state is in the store, and so in its saves."""
        return torch.optim.Optimizer.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the rates, and pulls the dense parameters, which a load may have changed."""
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ArgumentError("the state has another number of parameter groups")
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({k: saved[k] for k in ("lr", "initial_lr") if k in saved})
        self._pull()


def _groups_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[_Group]:
    groups = []
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ArgumentTypeError(f"{optimizer!r} is not an optimizer of PyTorch's")
        kind = type(optimizer)
        groups += [
            _Group(g, optimizer, _translate.rule_of(kind, g)) for g in optimizer.param_groups
        ]
        if any(state and state.get("step", 1) for state in optimizer.state.values()):
            raise ArgumentError(f"the {kind.__name__} has taken steps, whose state would be lost")
    return groups


def _broadcast(communicator: Communicator, tensors: Iterable[torch.Tensor]) -> None:
    """Gives every rank the values that these tensors have on rank 0."""
    trainers = communicator._communicator.trainers()
    for tensor in tensors:
        copy = tensor.detach().cpu().contiguous()
        data = copy.view(-1).view(torch.uint8).numpy().data
        for start in range(0, len(data), _BROADCAST_BYTES):
            piece = data[start : start + _BROADCAST_BYTES]
            first = trainers.all_gather(bytes(piece) if communicator.rank == 0 else b"", None)[0]
            piece[:] = first or b""
        if communicator.rank != 0:
            # An expanded tensor cannot be written in place.
            tensor.data = copy.to(tensor.device)


def _create(
    store: Store,
    name: str,
    parameter: nn.Parameter,
    rule: Optimizer,
    sparse: bool,
    resume: bool | None,
) -> None:
    if name in store and resume:
        spec = store[name].spec
        if (spec.shape, spec.dim) != (
            (None, parameter.shape[1]) if sparse else (parameter.shape, spec.dim)
        ):
            raise ArgumentError(
                f'the store\'s "{name}" does not fit the shape {tuple(parameter.shape)}'
            )
        store[name].configure(optimizer=rule)
        return
    if name in store:
        store.drop(name)
    if sparse:
        assign_matrix(store.create_sparse(name, parameter.shape[1], optimizer=rule), parameter)
    else:
        store.create_dense(name, parameter.detach(), optimizer=rule)


def distribute(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    store: Store,
    mode: Mode = "sync",
    *,
    local_sparse: Iterable[str] | None = None,
    resume: bool | None = None,
    **options: Any,
) -> tuple[nn.Module, DistributedOptimizer]:
    """Moves a model's embeddings and its optimizer to the store. Every rank calls it.

    Returns the model, which it changes in place, and an optimizer to use in place of the old. Each
    parameter becomes the variable of its name, and starts from rank 0's value.

    Args:
        model: Its nn.Embedding and nn.EmbeddingBag modules are replaced.
        optimizer: One or several of SGD, Adagrad, Adam, SparseAdam and AdamW, before any step.
        store: A client, or a LargeScaleKV.
        mode: See Communicator.
        local_sparse: In "geo", the embeddings that train locally. The others push at every step.
        resume: If the store has these variables, True goes on from them, False replaces them, and
            the default is an error.
        options: For the Communicator, such as rank, world_size and geo_steps.
    """
    groups = _groups_of([optimizer] if isinstance(optimizer, torch.optim.Optimizer) else optimizer)
    owners = {parameter: group for group in groups for parameter in group.settings["params"]}
    names = {parameter: name for name, parameter in model.named_parameters()}
    if owners.keys() - names.keys():
        raise ArgumentError("the optimizer has parameters that are not the model's")
    users = _translate.find_tables(model)
    for parameter, modules in users.items():
        for module in modules:
            _translate.check_embedding(names[parameter], module)
        trained = parameter in owners and parameter.requires_grad and not modules[0].sparse
        if trained and _translate.moves_unused_rows(owners[parameter].rule):
            warnings.warn(
                f"{names[parameter]}: momentum and weight decay will act only on the rows in use",
                stacklevel=2,
            )
    local = set(users) if local_sparse is None else _local_tables(model, users, local_sparse, mode)
    dense = {names[p]: p for p in owners if p not in users}

    communicator = Communicator(store, mode, **options)
    communicator.start()
    try:
        if communicator.rank == 0:
            moved = [*users, *dense.values()]
            if resume is None and (taken := [names[p] for p in moved if names[p] in store]):
                raise ArgumentError(
                    f'the store already has "{taken[0]}"; pass resume=True to go on from it, or'
                    " resume=False to replace it"
                )
            for each in moved:
                rule = owners[each].rule if each in owners else DEFAULT_OPTIMIZER
                _create(store, names[each], each, rule, each in users, resume)
        communicator.barrier(timeout=_SETUP_SECONDS)
        fixed = [p for p in names if p not in owners and p not in users]
        _broadcast(communicator, [*fixed, *model.buffers()])

        tables = {SparseVariable(communicator if p in local else store, names[p]): p for p in users}
        model = _replace(
            model,
            {
                module: _translate.stored_like(
                    module, variable, p not in owners or not p.requires_grad
                )
                for variable, p in tables.items()
                for module in users[p]
            },
        )
        distributed = DistributedOptimizer(model, communicator, groups, owners, dense, tables)
        # No rank may push before all have pulled.
        communicator.barrier()
    except BaseException as error:
        communicator._end(error)
        raise
    return model, distributed


def _local_tables(
    model: nn.Module, users: dict[nn.Parameter, list[nn.Module]], wanted: Iterable[str], mode: str
) -> set[nn.Parameter]:
    """Returns the tables that `local_sparse` names, by parameter or by module."""
    if mode != "geo" or isinstance(wanted, str):
        raise ArgumentError('local_sparse is a list of names, and needs mode="geo"')
    known = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p in users}
    modules = {name.removesuffix(".weight"): parameter for name, parameter in known.items()}
    try:
        return {(known | modules)[name] for name in wanted}
    except KeyError as error:
        raise ArgumentError(
            f"local_sparse has {error}, and the embeddings are {list(modules)}"
        ) from None


def _replace(model: nn.Module, stored: dict[nn.Module, nn.Module]) -> nn.Module:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in stored:
                parent._modules[name] = stored[child]
    return stored.get(model, model)
