"""PassCache, which trains a pass (a run of batches) on a device, with no calls to the store."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import torch

from sparsekv import _caches
from sparsekv._arrays import Keys, as_keys
from sparsekv._communicator import Communicator
from sparsekv._errors import ArgumentError, Error
from sparsekv._rows import WEIGHTS
from sparsekv.torch._cached_rows import CachedRows, check_cacheable
from sparsekv.torch._gradients import Gradients
from sparsekv.torch._modules import require_tables
from sparsekv.torch._stored_module import StoredModule

_T = TypeVar("_T")


class PassCache:
    """Keeps the rows of one pass on `device`, where the modules and SparseOptimizer use them.

    Args:
        model: Its variables must be on a client or a LargeScaleKV, under SGD, Adagrad,
            RowwiseAdagrad, Adam or AdamW, without admission or an accessor.
        device: Where the rows are kept. It needs room for two passes' rows and optimizer state.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device | str = "cpu") -> None:
        # Resolves "cuda" to "cuda:N", since the fetching thread may have another current device.
        self.device = torch.empty(0, device=device).device
        self._gradients = [module._table.gradients for module in require_tables(model)]
        self._paddings: dict[str, list[int]] = {each.variable.name: [] for each in self._gradients}
        for module in model.modules():
            if isinstance(module, StoredModule) and module.padding_idx is not None:
                self._paddings[module.variable.name].append(module.padding_idx)
        for each in self._gradients:
            check_cacheable(each.variable)
            if isinstance(each.variable.store, Communicator):
                raise ArgumentError("a pass cache takes the place of a Communicator; use its store")

    def passes(self, passes: Iterable[_T], keys: Callable[[_T], Any]) -> Iterator[_T]:
        """Yields each pass once its rows are here, fetches the next meanwhile, and writes back.

        `keys` gives every key that a pass will look up: an array, a list of arrays, or a dict of
        either by variable name. A variable that the dict leaves out is not cached. After the first
        pass, `keys` and the iterator of `passes` run on another thread.

        Saving, loading or closing the store writes the pass back first, and so does leaving the
        loop. After a load, the pass goes on from the loaded rows.
        """
        for each in self._gradients:
            _caches.write_back_kept(each.variable._store, each.variable.name)
        source = iter(passes)

        def prepare() -> tuple[_T, dict[Gradients, CachedRows]] | None:
            for item in source:
                return item, self._fetch(keys(item))
            return None

        changed: dict[Gradients, Keys] = {}

        def end(gradients: Gradients, rows: CachedRows) -> None:
            if sys.is_finalizing():
                # Closing the store has written the pass back, and PyTorch may crash this late.
                return
            gradients.cached = None
            # Gradients that no step has used yet are pushed to the store by the next step.
            if (left := rows.gradient_by_key()) is not None:
                gradients.add((left[0], {WEIGHTS: left[1]}))
            # After a `break`, Python only prints an error from here. So the rows are kept, and the
            # variable's next lookup, pass or save, or the store's close, sends them or raises.
            _caches.keep_until_written(rows)
            _caches.write_back_kept(rows.store, rows.name)
            changed[gradients] = rows.keys[rows.written]

        with ThreadPoolExecutor(1, "sparsekv-pass") as executor:
            ready = prepare()
            while ready is not None:
                (item, tables), ready = ready, None
                with ExitStack() as stack:
                    for gradients, rows in tables.items():
                        if gradients.cached is not None:
                            raise Error("another pass is under way; close its iterator first")
                        rows.begin(changed.get(gradients, rows.keys[:0]))
                        gradients.cached = rows
                        stack.callback(end, gradients, rows)
                    following = executor.submit(prepare)
                    yield item
                ready = following.result()
                # A variable that this pass did not cache was trained in the store, so any of its
                # rows may have changed.
                for gradients, rows in ready[1].items() if ready else ():
                    changed[gradients] = changed[gradients] if gradients in tables else rows.keys

    def flush(self) -> None:
        """Writes back what the present pass has trained so far, so that pulls see it."""
        for each in self._gradients:
            if (rows := each.cached) is not None:
                rows.write_back()

    def _fetch(self, given: Any) -> dict[Gradients, CachedRows]:
        by_name = given if isinstance(given, Mapping) else dict.fromkeys(self._paddings, given)
        by_name = {getattr(variable, "name", variable): keys for variable, keys in by_name.items()}
        if unknown := by_name.keys() - self._paddings.keys():
            raise ArgumentError(
                f"the model has no variable {unknown.pop()!r}, only {list(self._paddings)}"
            )
        tables = {}
        for each in self._gradients:
            if (wanted := by_name.get(name := each.variable.name)) is not None:
                several = isinstance(wanted, list | tuple) and wanted and np.ndim(wanted[0])
                arrays = [*(wanted if several else [wanted]), self._paddings[name]]
                distinct = np.unique(np.concatenate([as_keys(array).ravel() for array in arrays]))
                tables[each] = CachedRows(each.variable, distinct, self.device)
        return tables
