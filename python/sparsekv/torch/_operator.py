"""Lookups as a torch.library operator, which torch.compile can put in a graph.

One call of the operator serves many tables. An operator costs more than a plain call, so modules
use it only while they are compiled.

A compiled backward pass computes every gradient, even when autograd.grad wants only some. So a
second operator only stages the tables' gradients. Each table has an anchor, an empty input of the
lookup, with a hook that commits them. Autograd runs the hook only if it wants the table's gradient.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, List, TypeAlias  # noqa: UP035

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from sparsekv._arrays import Floats
from sparsekv._errors import ArgumentError
from sparsekv._rows import WEIGHTS
from sparsekv.torch._bags import BagArguments, Bags
from sparsekv.torch._batch import Batch
from sparsekv.torch._gradients import Push
from sparsekv.torch._lookup import Lookup, Request, prepare
from sparsekv.torch._table import Table, tables_by_number

# PyTorch 2.6 does not accept list[Tensor] in an operator's signature.
_Tensors: TypeAlias = List[Tensor]  # noqa: UP006

# The tensors of one request: the anchor, the table's number, and the keys, offsets and weights.
_TENSORS = 5
_ANCHOR, _WEIGHTS = 0, 4

# For each backward pass in progress, the gradients that wait for their table's anchor.
_staged: dict[int, dict[Table, list[Push]]] = {}


def _commit(table: "weakref.ref[Table]", anchor: Tensor) -> None:
    anchor.grad = None
    staged = _staged.get(torch._C._current_graph_task_id(), {})
    if (alive := table()) is None:
        return
    for keys, columns in staged.pop(alive, []):
        if alive.gradients.cached is None:
            alive.gradients.add((keys, columns))
        else:
            alive.gradients.cached.add_gradient(keys, columns[WEIGHTS])


def give_anchor(table: Table) -> None:
    """The anchor's shape is (0, dim), which also tells the compiler the width of a row."""
    dim = table.variable._store._rows.describe(table.variable.name).spec.dim
    with torch.inference_mode(False):
        table.anchor = torch.empty(0, dim, dtype=torch.float32, device="cpu", requires_grad=True)
    table.anchor.register_post_accumulate_grad_hook(partial(_commit, weakref.ref(table)))


def _decode(tensors: Sequence[Tensor], plan: str) -> tuple[list[Request], Any, Any]:
    """Returns the requests, the shows and the clicks that look_up_in_graph encoded."""
    *settings, tallies = plan.split(";")
    requests = []
    for place, text in enumerate(settings):
        anchor, number, keys, offsets, weights = tensors[place * _TENSORS :][:_TENSORS]
        mode, padding, missing, layout, given = text.split(",")
        arguments = BagArguments(
            keys,
            offsets if "o" in given else None,
            weights if "w" in given else None,
            layout,  # type: ignore[arg-type]
        )
        requests.append(
            Request(
                tables_by_number[int(number)],
                anchor if "t" in given else None,
                arguments,
                None if mode == "None" else mode,
                None if padding == "None" else int(padding),
                missing,
            )
        )
    return (
        requests,
        tensors[-2] if "s" in tallies else None,
        tensors[-1] if "c" in tallies else None,
    )


def _results_of(lookups: Sequence[Lookup]) -> list[Floats]:
    """Returns what `Lookup.output` takes, from each table's pass cache if it has one."""
    for each in lookups:
        each.needs_rows |= each.request.table.gradients.cached is not None
    batch = Batch([each for each in lookups if each.request.table.gradients.cached is None])
    batch.pull()
    pulled = (batch.results[place] for place in range(len(batch.lookups)))
    return [
        next(pulled)
        if (cached := each.request.table.gradients.cached) is None
        else cached.lookup(each.keys, each.request.padding, each.request.missing, False)
        .cpu()
        .numpy()
        for each in lookups
    ]


@torch.library.custom_op("sparsekv::lookup", mutates_args=())
def _lookup(tensors: _Tensors, plan: str) -> _Tensors:
    requests, show, click = _decode(tensors, plan)
    prepare(requests, show, click)
    lookups = [Lookup(request, show, click) for request in requests]
    outputs = [each.output(rows) for each, rows in zip(lookups, _results_of(lookups), strict=True)]
    for request, output, anchor in zip(requests, outputs, tensors[::_TENSORS], strict=False):
        if output.shape[-1] != anchor.shape[1]:
            raise ArgumentError(
                f'variable "{request.table.variable.name}" has changed its dim since the module was'
                " built; build the module again"
            )
    return outputs


@_lookup.register_fake
def _lookup_shapes(tensors: list[Tensor], plan: str) -> list[Tensor]:
    outputs = []
    for place, text in enumerate(plan.split(";")[:-1]):
        anchor, _, keys, offsets, _ = tensors[place * _TENSORS :][:_TENSORS]
        mode, _, _, layout, given = text.split(",")
        shape = tuple(keys.shape)
        if mode != "None":
            shape = (offsets.shape[0] - (layout != "starts"),) if "o" in given else shape[:1]
        outputs.append(anchor.new_empty(*shape, anchor.shape[1]))
    return outputs


@torch.library.custom_op("sparsekv::stage_gradients", mutates_args=())
def _stage(tensors: _Tensors, plan: str, grads: _Tensors) -> Tensor:
    """Returns the gradients of the per-sample weights that want one, flat and end to end."""
    if (task := torch._C._current_graph_task_id()) not in _staged:
        _staged[task] = {}
        torch.autograd.Variable._execution_engine.queue_callback(partial(_staged.__delitem__, task))
    requests, show, click = _decode(tensors, plan)
    results = [torch.empty(0, dtype=torch.float32, device="cpu")]
    for request, grad, text in zip(requests, grads, plan.split(";"), strict=False):
        lookup, wants_weights = Lookup(request, show, click), "g" in text.split(",")[-1]
        # A graph cannot keep rows whose number it does not know, so these cases pull them again.
        lookup.needs_rows = wants_weights or request.mode == "max"
        rows = _results_of([lookup])[0] if lookup.needs_rows else None
        if request.anchor is not None:
            _staged[task].setdefault(request.table, []).append(lookup.push(grad, rows))
        if wants_weights and rows is not None:
            results.append(_weight_gradients(lookup, grad, rows))
    return torch.cat(results)


def _weight_gradients(lookup: Lookup, grad: Tensor, rows: Floats) -> Tensor:
    """Returns a gradient for every weight, which is zero for those that are in no bag."""
    arguments = lookup.request.arguments
    places = torch.arange(arguments.keys.numel(), device="cpu").view(arguments.keys.shape)
    in_bags = Bags.parse(arguments._replace(weights=places), lookup.request.padding).weights
    result = torch.zeros(places.numel(), dtype=torch.float32, device="cpu")
    result[in_bags] = lookup.weight_gradients(grad, rows)
    return result


def _wanted_weights(tensors: Sequence[Tensor], plan: str) -> dict[int, Tensor]:
    """Returns the per-sample weights that want a gradient, by their place among the tensors."""
    wanted = ["g" in text.split(",")[-1] for text in plan.split(";")[:-1]]
    places = [place * _TENSORS + _WEIGHTS for place in range(len(wanted)) if wanted[place]]
    return {place: tensors[place] for place in places}


@_stage.register_fake
def _stage_shape(tensors: list[Tensor], plan: str, grads: list[Tensor]) -> Tensor:
    count = sum(weights.numel() for weights in _wanted_weights(tensors, plan).values())
    return torch.empty(count, dtype=torch.float32, device="cpu")


# Without an effect, the compiler deletes a call whose result is unused, and merges equal calls.
_register_effectful_op(torch.ops.sparsekv.stage_gradients.default, _EffectType.ORDERED)


def _save_inputs(ctx: Any, inputs: tuple[list[Tensor], str], output: Any) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.plan = inputs[1]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor | None], None]:
    tensors = list(ctx.saved_tensors)
    flat = _stage([each.detach() for each in tensors], ctx.plan, grads)
    results: list[Tensor | None] = [None] * len(tensors)
    for place in range(_ANCHOR, len(grads) * _TENSORS, _TENSORS):
        # Not zeros_like, which the compiler would move to the GPU for the sake of CUDA graphs.
        results[place] = flat[:0].view(tensors[place].shape)
    start = 0
    for place, weights in _wanted_weights(tensors, ctx.plan).items():
        results[place] = flat[start : start + weights.numel()].view(weights.shape).to(weights)
        start += weights.numel()
    return results, None


_lookup.register_autograd(_backward, setup_context=_save_inputs)


def look_up_in_graph(requests: Sequence[Request], show: Any, click: Any) -> list[Tensor]:
    """Does what look_up does, in a form that torch.compile can trace."""
    nothing = torch.empty(0, device="cpu")
    tensors, settings = [], []
    for table, anchor, arguments, mode, padding, missing in requests:
        keys, offsets, weights, layout = arguments
        # Which of these apply: trained, offsets, weights, and gradients for the weights.
        given = "t" * (anchor is not None) + "o" * (offsets is not None)
        if weights is not None:
            given += "w" + "g" * weights.requires_grad
        settings.append(f"{mode},{padding},{missing},{layout},{given}")
        tensors += [table.anchor.detach() if anchor is None else anchor, table.number]
        tensors += [nothing if x is None else torch.as_tensor(x) for x in (keys, offsets, weights)]
    tensors += [nothing if x is None else torch.as_tensor(x).detach() for x in (show, click)]
    settings.append("s" * (show is not None) + "c" * (click is not None))
    outputs: list[Tensor] = _lookup(tensors, ";".join(settings))
    return outputs
