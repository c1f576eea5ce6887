"""Pulls many lookups with one plan, and sums their gradients with the same plan."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsekv import _native
from sparsekv._arrays import Floats, as_keys
from sparsekv._rows import Rows, Schema, reads_zeros
from sparsekv.torch._lookup import Lookup
from sparsekv.torch._table import Table


class Batch:
    """Lookups that share one round trip to each store. A lookup's *place* is its index here."""

    def __init__(self, lookups: list[Lookup]) -> None:
        self.lookups = lookups
        # What the plans fill, by place. `pull` makes those that are missing.
        self.results: dict[int, Floats] = {}
        # Each plan has one table's lookups. They are in reverse, since that is the order in which
        # autograd would add their gradients if each had a node of its own.
        self._plans: dict[int, tuple[_native.VariablePlan, list[int]]] = {}  # By place.

    def pull(self) -> None:
        by_store: dict[Rows, list[int]] = {}
        for place, lookup in enumerate(self.lookups):
            by_store.setdefault(lookup.request.table.variable._store._rows, []).append(place)
        given = dict(self.results)
        for rows, places in by_store.items():
            names = [self.lookups[place].request.table.variable._name for place in places]
            rows.call_with_schemas(names, partial(self._pull, rows, places, given))

    def _pull(
        self,
        rows: Rows,
        places: list[int],
        given: Mapping[int, Floats],
        schemas: Sequence[Schema],
    ) -> None:
        lookups, results = self.lookups, self.results
        groups: dict[tuple[Table, str], list[int]] = {}
        padded = []
        will_push = False
        for place, schema in zip(reversed(places), reversed(schemas), strict=True):
            dim = schema.spec.dim
            table, anchor, _, mode, padding, missing = lookups[place].request
            if place not in given:
                results[place] = lookups[place].new_result(dim)
            groups.setdefault((table, missing), []).append(place)
            will_push |= anchor is not None
            if padding is not None and mode is None:
                padded.append((place, table, padding, np.empty((1, dim), np.float32)))
        variables: list[_native.VariableLookups] = [
            (
                table.variable._name,
                reads_zeros(missing),
                [lookups[place].pulled_into(results[place]) for place in group],
            )
            for (table, missing), group in groups.items()
        ]
        # A padding key reads as zeros unless it has a row, whatever other missing keys read as.
        for _, table, padding, row in padded:
            variables.append(
                (table.variable._name, True, [(as_keys([padding]), row, None, None, False)])
            )
        for plan in zip(rows.pull_planned(variables, will_push), groups.values(), strict=False):
            for place in plan[1]:
                self._plans[place] = plan
        for place, _, padding, row in padded:
            results[place][lookups[place].keys == padding] = row

    def forget_outputs(self) -> None:
        """Keeps only what the backward pass needs."""
        self.results = {k: v for k, v in self.results.items() if self.lookups[k].needs_rows}

    def record(self, grads: Mapping[int, Floats]) -> None:
        """Gives the tables their gradients. `grads` has those of some outputs, by place."""
        summed: list[Any] = []
        tables = []
        for plan, group in dict(map(self._plans.__getitem__, grads)).items():
            gradients = self.lookups[group[0]].request.table.gradients
            given = []
            for place in group:
                if place in grads and not (lookup := self.lookups[place]).needs_rows:
                    tallies = lookup.tallies
                    given.append((grads[place], tallies.get("show"), tallies.get("click")))
            # A key's gradients are added one by one. So once a table has some, more cannot be
            # summed ahead without changing the bits.
            if len(given) == len(group) and not gradients.any():
                summed.append((plan, given))
                tables.append(gradients)
                continue
            for place in filter(grads.__contains__, group):
                gradients.add(self.lookups[place].push(grads[place], self.results.get(place)))
        for gradients, push in zip(tables, _native.sum_planned(summed, False), strict=True):
            gradients.add(push)
