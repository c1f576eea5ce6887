"""Turns an ordinary model and its optimizer into distributed ones."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from sparsekv._collectives import LONGEST_TIMEOUT
from sparsekv._communicator import Communicator, Mode
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._optimizers import Optimizer, RowwiseAdagrad
from sparsekv._spec import Initializer
from sparsekv._store import DEFAULT_OPTIMIZER, Store
from sparsekv._variables import SparseVariable, assign_matrix
from sparsekv.torch import _translate
from sparsekv.torch._distributed_optimizer import DistributedOptimizer, Group
from sparsekv.torch._ranks import gather_over_communicator
from sparsekv.torch._table import StoredWeight


def _groups_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[Group]:
    groups = []
    for optimizer in _translate.unwrapped(optimizers):
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ArgumentTypeError(f"{optimizer!r} is not an optimizer of PyTorch's")
        kind = type(optimizer)
        groups += [Group(g, optimizer, _translate.rule_of(kind, g)) for g in optimizer.param_groups]
        if any(state and state.get("step", 1) for state in optimizer.state.values()):
            raise ArgumentError(f"the {kind.__name__} has taken steps, whose state would be lost")
    return groups


def _broadcast(communicator: Communicator, tensors: Iterable[torch.Tensor]) -> None:
    """Gives every rank the values that these tensors have on rank 0."""
    for tensor in tensors:
        copy = tensor.detach().cpu().contiguous()
        data = copy.view(-1).view(torch.uint8).numpy().data
        first = gather_over_communicator(
            communicator, bytes(data) if communicator.rank == 0 else b""
        )
        if communicator.rank != 0:
            data[:] = first[0]
            # An expanded tensor cannot be written in place.
            tensor.data = copy.to(tensor.device)


def _create(
    store: Store,
    name: str,
    parameter: nn.Parameter,
    rule: Optimizer,
    initializer: Initializer | None,
    resume: bool | None,
) -> None:
    """Creates a parameter's variable. Only a table has an `initializer`."""
    sparse = initializer is not None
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
    if initializer is not None and parameter.is_meta:
        # The table gets no rows: a key reads as its first value until it is trained.
        dim, seed = parameter.shape[1], torch.initial_seed()
        store.create_sparse(name, dim, optimizer=rule, initializer=initializer, seed=seed)
    elif sparse:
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
        model: Its nn.Embedding and nn.EmbeddingBag modules, and TorchRec's collections, become
            sparsekv's. Tables on the meta device are never allocated.
        optimizer: One or several of SGD, Adagrad, Adam, SparseAdam, AdamW and TorchRec's
            RowWiseAdagrad, before any step. They may be inside TorchRec's KeyedOptimizerWrapper
            and CombinedOptimizer.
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
    # Tables that are stored already stay as they are, and need a SparseOptimizer.
    names = {p: name for p, name in names.items() if not isinstance(p, StoredWeight)}
    if owners.keys() - names.keys():
        raise ArgumentError("the optimizer has parameters that are not the model's")
    for parameter, name in names.items():
        if hasattr(parameter, "_in_backward_optimizers"):
            raise ArgumentError(
                f"{name} has an optimizer from apply_optimizer_in_backward, and the store trains"
                " only in a step. Leave that call out, and give distribute that optimizer too"
            )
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
    dense = {p: names[p] for p in owners if p not in users}
    _check_dense(model, users, {name: owners[p].rule for p, name in dense.items()})
    initializers = _translate.initializers_of(model, users)

    communicator = Communicator(store, mode, **options)
    communicator.start()
    try:
        if communicator.rank == 0:
            moved = [*users, *dense]
            if resume is None and (taken := [names[p] for p in moved if names[p] in store]):
                raise ArgumentError(
                    f'the store already has "{taken[0]}"; pass resume=True to go on from it, or'
                    " resume=False to replace it"
                )
            for each in moved:
                rule = owners[each].rule if each in owners else DEFAULT_OPTIMIZER
                _create(store, names[each], each, rule, initializers.get(each), resume)
        # Rank 0 may take long to send large tables. A long timeout does not hide its death.
        communicator.barrier(timeout=LONGEST_TIMEOUT)
        fixed = [p for p in names if p not in owners and p not in users]
        _broadcast(communicator, [*fixed, *model.buffers()])

        variables = {
            p: SparseVariable(communicator if p in local else store, names[p]) for p in users
        }
        frozen = {p for p in users if p not in owners or not p.requires_grad}
        _translate.convert(model, users, variables, frozen, communicator)
        for group in groups:
            group.source.state.clear()  # Adagrad's is as large as the tables.
        distributed = DistributedOptimizer(model, communicator, groups, dense)
        # No rank may push before all have pulled.
        communicator.barrier()
    except BaseException as error:
        communicator._end(error)
        raise
    return model, distributed


def _check_dense(
    model: nn.Module, tables: dict[nn.Parameter, list[nn.Module]], rules: dict[str, Optimizer]
) -> None:
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_meta and tensor not in tables:
            raise ArgumentError(
                f"{name} is on the meta device, and so has no values. Only embedding tables may be;"
                " build the other layers on a real device"
            )
        if isinstance(rules.get(name), RowwiseAdagrad):
            raise ArgumentError(
                f"{name} is no embedding table, and the servers have RowWiseAdagrad only for those;"
                " give distribute a list of two optimizers, with another for the dense parameters"
            )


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
