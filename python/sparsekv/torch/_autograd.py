"""Runs a call's lookups, and joins their outputs to autograd with one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from sparsekv._arrays import Floats, as_floats
from sparsekv.torch._batch import Batch
from sparsekv.torch._deferred import can_defer, defer
from sparsekv.torch._lookup import Lookup, Request, prepare


def as_matrix(grad: torch.Tensor) -> Floats:
    """Copies only if it must. The gradient of torch.cat's input is columns of a wider matrix."""
    if type(grad) is torch.Tensor and grad.dim() == 2 and grad.dtype is torch.float32:
        matrix: Floats = grad.numpy(force=True)
        if matrix.strides[1] == 4 and matrix.strides[0] >= 4 * matrix.shape[1]:
            return matrix
    return as_floats(grad, "the gradient").reshape(-1, grad.shape[-1])


def _is_wanted(accumulator: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:  # It refuses to answer for the very leaves that autograd.grad wants.
        return True


def wanted_inputs(ctx: Any) -> list[bool]:
    """For each weight that a node takes, whether this backward pass wants its gradient."""
    nodes = ctx.next_functions
    return [True] if len(nodes) == 1 else [_is_wanted(node) for node, _ in nodes]


class _ToTables(torch.autograd.Function):
    """Gives the outputs of the trained lookups, and records their tables' gradients."""

    @staticmethod
    def forward(ctx: Any, batch: Batch, places: list[int], *anchors: torch.Tensor) -> Any:
        ctx.batch, ctx.places = batch, places
        # A table whose output is not used gets no gradient, and so takes no step.
        ctx.set_materialize_grads(False)
        return tuple([batch.lookups[place].output(batch.results[place]) for place in places])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        given = zip(ctx.places, grads, wanted_inputs(ctx), strict=True)
        ctx.batch.record(
            {place: as_matrix(grad) for place, grad, wanted in given if wanted and grad is not None}
        )
        return (None,) * (2 + len(grads))


class _ToTable(torch.autograd.Function):
    """_ToTables for one lookup, with less overhead. A model with separate modules has one each."""

    @staticmethod
    def forward(ctx: Any, batch: Batch, place: int, anchor: torch.Tensor) -> torch.Tensor:
        ctx.source = batch, place
        return batch.lookups[place].output(batch.results[place])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None, None]:
        batch, place = ctx.source
        batch.record({place: as_matrix(grad)})
        return None, None, None


class _ToWeights(torch.autograd.Function):
    """Passes an output through, and gives the per-sample weights their gradient.

    It is a node of its own, since autograd.grad may ask for that gradient alone, and the table must
    then record none.
    """

    @staticmethod
    def forward(
        ctx: Any, output: torch.Tensor, weights: torch.Tensor, lookup: Lookup, rows: Floats
    ) -> torch.Tensor:
        ctx.lookup, ctx.rows = lookup, rows
        return output.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad, ctx.lookup.weight_gradients(grad, ctx.rows), None, None


def _tracked(batch: Batch) -> dict[int, torch.Tensor]:
    """Returns the outputs of the trained lookups, by place."""
    anchors = {
        place: anchor
        for place, lookup in enumerate(batch.lookups)
        if (anchor := lookup.request.anchor) is not None
    }
    if len(anchors) <= 1:
        return {place: _ToTable.apply(batch, place, anchor) for place, anchor in anchors.items()}
    return dict(zip(anchors, _ToTables.apply(batch, list(anchors), *anchors.values()), strict=True))


def _pull_now(lookups: list[Lookup]) -> list[torch.Tensor]:
    batch = Batch(lookups)
    batch.pull()
    tracked, outputs = _tracked(batch), []
    for place, lookup in enumerate(lookups):
        result = batch.results[place]
        output = tracked[place] if place in tracked else lookup.output(result)
        if lookup.weights is not None and lookup.weights.requires_grad:
            output = _ToWeights.apply(output, lookup.weights, lookup, result)
        outputs.append(output)
    batch.forget_outputs()
    return outputs


def _track_waiting(batch: Batch, place: int) -> torch.Tensor:
    lookup = batch.lookups[place]
    if (anchor := lookup.request.anchor) is None:
        return lookup.output(batch.results[place])
    output: torch.Tensor = _ToTable.apply(batch, place, anchor)
    return output


def look_up(requests: Sequence[Request], show: Any, click: Any) -> list[torch.Tensor]:
    """Returns each request's output, which is on the CPU unless a pass cache has the rows."""
    prepare(requests, show, click)
    if len(requests) == 1 and requests[0].table.gradients.cached is None:
        lookup = Lookup(requests[0], show, click)
        return [defer(lookup, _track_waiting)] if can_defer(lookup) else _pull_now([lookup])
    lookups = [Lookup(x, show, click) for x in requests if x.table.gradients.cached is None]
    pulled, outputs = iter(_pull_now(lookups)), []
    for table, anchor, arguments, mode, padding, missing in requests:
        if (cached := table.gradients.cached) is None:
            outputs.append(next(pulled))
        elif mode is None:
            outputs.append(cached.lookup(arguments.keys, padding, missing, anchor is not None))
        else:
            outputs.append(cached.pool(arguments, mode, padding, missing, anchor is not None))
    return outputs
