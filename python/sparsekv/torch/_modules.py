"""The counterparts of nn.Embedding and nn.EmbeddingBag."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from sparsekv._arrays import as_keys, as_uint64, choose
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._rows import WEIGHTS, Read, reads_zeros
from sparsekv._variables import Missing, SparseVariable, assign_matrix
from sparsekv.torch._cached_rows import CachedRows
from sparsekv.torch._gradients import Gradients
from sparsekv.torch._lookup import Bags, Lookup, pool, tallies_of, track

Mode: TypeAlias = Literal["sum", "mean", "max"]


def check_mode(mode: str) -> str:
    return choose(mode, "mode", {name: name for name in ("sum", "mean", "max")})


class StoredModule(torch.nn.Module):
    """A module whose weights are variables in a store, and so are not among its parameters."""

    def __init__(
        self,
        variables: Iterable[SparseVariable],
        padding_idx: int | None,
        missing: Missing,
        freeze: bool,
    ) -> None:
        super().__init__()
        self._gradients: dict[SparseVariable, Gradients] = {}
        for variable in variables:
            if not isinstance(variable, SparseVariable):
                raise ArgumentTypeError(
                    f"{type(self).__name__} takes a variable from create_sparse, not {variable!r}"
                )
            self._gradients[variable] = Gradients(variable)
        reads_zeros(missing)
        self.missing = missing
        self.freeze = freeze
        self.padding_idx: int | None = None
        if padding_idx is not None:
            self.padding_idx = int(as_keys(as_uint64(padding_idx, "padding_idx")))
        # An empty tensor that follows to() and half(), and so gives the output's device and dtype.
        # It is not a buffer, since DDP would broadcast a buffer in every forward pass.
        self._like = torch.empty(0, dtype=torch.float32, device="cpu")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `freeze`. Calling requires_grad_ on a parent module does not affect this one."""
        self.freeze = not requires_grad
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self._like = fn(self._like)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _destination(self, variable: SparseVariable) -> Gradients | None:
        return self._gradients[variable] if torch.is_grad_enabled() and not self.freeze else None

    def _cached(self, variable: SparseVariable) -> CachedRows | None:
        return self._gradients[variable].resolve().cached

    def _lookup_options(self, variable: SparseVariable) -> tuple[int | None, str, bool]:
        """Returns the `padding`, `missing` and `trained` arguments of a cached lookup."""
        return self.padding_idx, self.missing, self._destination(variable) is not None

    def _tallied_variables(self, show: Any, click: Any) -> set[SparseVariable]:
        """Returns the click-through variables if shows or clicks are given, and otherwise none."""
        if show is None and click is None:
            return set()
        found = {v for v in self._gradients if v._store._rows.describe(v.name).spec.accessor}
        if not found:
            raise ArgumentError("show and click need a variable with the click-through accessor")
        return found

    def _place(self, output: torch.Tensor, keys: Any) -> torch.Tensor:
        """Moves the output to the module's device or, if that is the CPU, to the keys' device."""
        follows_keys = self._like.is_cpu and isinstance(keys, torch.Tensor)
        return output.to(keys.device if follows_keys else self._like.device, self._like.dtype)


class _OneTable(StoredModule):
    def __init__(
        self,
        variable: SparseVariable,
        *,
        padding_idx: int | None = None,
        missing: Missing = "init",
        freeze: bool = False,
    ) -> None:
        super().__init__([variable], padding_idx, missing, freeze)
        self.variable = variable

    @property
    def embedding_dim(self) -> int:
        """The variable's dim."""
        return self.variable.dim

    @classmethod
    def from_pretrained(
        cls,
        variable: SparseVariable,
        embeddings: ArrayLike | torch.Tensor,
        freeze: bool = True,
        *,
        keys: ArrayLike | None = None,
        **options: Any,
    ) -> Self:
        """Assigns a matrix's rows to `keys`, by default 0, 1, 2..., and returns a module."""
        if keys is None and (options.get("padding_idx") or 0) < 0:
            options["padding_idx"] += np.shape(embeddings)[0]
        module = cls(variable, freeze=freeze, **options)
        assign_matrix(variable, embeddings, keys)
        return module

    def extra_repr(self) -> str:
        settings = {"padding_idx": None, "missing": "init", "freeze": False}
        changed = [
            f"{k}={getattr(self, k)!r}" for k, v in settings.items() if getattr(self, k) != v
        ]
        return ", ".join([repr(self.variable), *changed])


class Embedding(_OneTable):
    """nn.Embedding on a stored variable. Any 64-bit integer is a key.

    Args:
        variable: From create_sparse.
        padding_idx: A key that is never trained. It reads as zeros unless it has been assigned.
        missing: What an unknown key reads as: its first value ("init") or "zeros".
        freeze: Gives the variable no gradients.
    """

    @torch.compiler.disable
    def forward(self, input: torch.Tensor, *, show: Any = None, click: Any = None) -> torch.Tensor:
        """Returns a tensor of the keys' shape plus (dim,).

        `show` and `click` go with the gradients to a click-through variable. They may lack the
        keys' last axes, as a batch's labels do.
        """
        if (cached := self._cached(self.variable)) is not None:
            return self._place(cached.lookup(input, *self._lookup_options(self.variable)), input)
        name, keys = self.variable.name, as_keys(input)
        tallied = self._tallied_variables(show, click)
        tallies = tallies_of(keys.shape, show, click) if tallied else {}
        reads = [Read(name, keys, missing=self.missing)]
        if self.padding_idx is not None:
            reads.append(Read(name, as_keys(self.padding_idx), missing="zeros"))
        rows, *padding = (columns[WEIGHTS] for columns in self.variable._store._rows.read(reads))
        if padding:
            rows[keys == self.padding_idx] = padding[0]
        lookup = Lookup(keys.flatten(), self._destination(self.variable), self.padding_idx, tallies)
        return self._place(track(lookup, rows), input)


class EmbeddingBag(_OneTable):
    """nn.EmbeddingBag on a stored variable. An empty bag gives zeros.

    Args:
        variable: From create_sparse.
        mode: "sum", "mean" or "max".
        padding_idx: A key that is left out of every bag.
        include_last_offset: The offsets have one more entry, the end of the last bag.
        missing: What an unknown key reads as: its first value ("init") or "zeros".
        freeze: Gives the variable no gradients.
    """

    def __init__(
        self,
        variable: SparseVariable,
        mode: Mode = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        missing: Missing = "init",
        freeze: bool = False,
    ) -> None:
        super().__init__(variable, padding_idx=padding_idx, missing=missing, freeze=freeze)
        self.mode = check_mode(mode)
        self.include_last_offset = include_last_offset

    @torch.compiler.disable
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        show: Any = None,
        click: Any = None,
    ) -> torch.Tensor:
        """Pools each row of a 2-D input, or the bags of a 1-D one that start at `offsets`.

        `show` and `click`, one for each bag, go with the gradients to a click-through variable.
        """
        if (cached := self._cached(self.variable)) is not None:
            arguments = (input, offsets, per_sample_weights)
            options = self._lookup_options(self.variable)
            return self._place(
                cached.pool(arguments, self.mode, self.include_last_offset, *options), input
            )
        bags = Bags.parse(input, offsets, per_sample_weights, self.include_last_offset)
        bags = bags.without(self.padding_idx)
        rows = self.variable.pull(bags.keys, missing=self.missing)
        tallies = bags.tallies(show, click) if self._tallied_variables(show, click) else {}
        pooled = pool(bags, rows, self.mode, self._destination(self.variable), tallies)
        return self._place(pooled, input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
