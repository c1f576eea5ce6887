"""EmbeddingBagCollection, which pools many features' bags with one round trip to each store."""

from collections.abc import Mapping
from typing import Any

import torch

from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._variables import Missing, SparseVariable
from sparsekv.torch._bags import bags_by_feature
from sparsekv.torch._modules import Embedding, Mode, check_mode, look_up_all
from sparsekv.torch._stored_module import VERSION_WITHOUT_ROWS


def _of_all_tables(name: str) -> Any:
    """A property that reads an attribute of the first table, and sets that of each."""

    def get(self: Any) -> Any:
        return getattr(next(self.tables.children()), name)

    def set_all(self: Any, value: Any) -> None:
        for table in self.tables.children():
            setattr(table, name, value)

    return property(get, set_all)


class EmbeddingBagCollection(torch.nn.Module):
    """Pools the bags of many features, with one round trip to each store.

    Its `tables` has an Embedding for each variable, named after the variable's first feature.

    Args:
        variables: Each feature's variable. Features may share one.
        mode: "sum", "mean" or "max", for all or by feature.
        is_weighted: Whether to apply the weights of a KeyedJaggedTensor. It is needed only if that
            has weights.
        padding_idx: A key that is left out of every bag.
        missing: What an unknown key reads as: its first value ("init") or "zeros".
        freeze: Gives the variables no gradients.
    """

    _version = 2
    padding_idx = _of_all_tables("padding_idx")
    missing = _of_all_tables("missing")
    freeze = _of_all_tables("freeze")

    def __init__(
        self,
        variables: Mapping[str, SparseVariable],
        mode: Mode | Mapping[str, Mode] = "sum",
        *,
        is_weighted: bool | None = None,
        padding_idx: int | None = None,
        missing: Missing = "init",
        freeze: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(variables, Mapping):
            raise ArgumentTypeError(
                "variables must map each feature's name to its variable; for TorchRec's configs,"
                " use sparsekv.torchrec"
            )
        modes = mode if isinstance(mode, Mapping) else dict.fromkeys(variables, mode)
        if modes.keys() != variables.keys():
            raise ArgumentError(f"mode names {list(modes)}, and the features are {list(variables)}")
        self.modes = {name: check_mode(each) for name, each in modes.items()}
        self.is_weighted = is_weighted
        self.tables = torch.nn.Module()
        names: dict[SparseVariable, str] = {}
        for feature, variable in variables.items():
            table = Embedding(variable, padding_idx=padding_idx, missing=missing, freeze=freeze)
            if variable not in names:
                # A submodule's name may have no dot, and may not be a method's, such as "type".
                name = str(feature).replace(".", "_")
                while not name or hasattr(self.tables, name):
                    name += "_"
                self.tables.add_module(names.setdefault(variable, name), table)
        self._table_names = {feature: names[variable] for feature, variable in variables.items()}

    @property
    def variables(self) -> dict[str, SparseVariable]:
        """Each feature's variable."""
        return {k: getattr(self.tables, name).variable for k, name in self._table_names.items()}

    def requires_grad_(self, requires_grad: bool = True) -> "EmbeddingBagCollection":
        """Sets `freeze`, and leaves alone any other module that uses the same variables."""
        for child in [
            *self.tables.children(),
            *(c for c in self.children() if c is not self.tables),
        ]:
            child.requires_grad_(requires_grad)
        for parameter in self.parameters(recurse=False):
            parameter.requires_grad_(requires_grad)
        return self

    def forward(
        self, features: Any, *, show: Any = None, click: Any = None
    ) -> dict[str, torch.Tensor]:
        """Returns a (bags, dim) tensor for each of its features, and ignores any others.

        `features` is TorchRec's KeyedJaggedTensor, or maps each name to the arguments of
        EmbeddingBag: a 2-D tensor, or the tuple (input, offsets[, per_sample_weights]). `show` and
        `click`, one for each bag, go with the gradients to the click-through variables.
        """
        bags = bags_by_feature(features, list(self.modes), self.is_weighted)
        tables: Any = self.tables._modules
        wanted = [
            (tables[self._table_names[name]], bags[name], mode) for name, mode in self.modes.items()
        ]
        return dict(zip(self.modes, look_up_all(wanted, show, click), strict=True))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        if local_metadata.get("version") != VERSION_WITHOUT_ROWS:
            return
        for name, table in self.tables.named_children():
            if not any(key.startswith(f"{prefix}tables.{name}.") for key in state_dict):
                table._note_state_without_rows()  # type: ignore[operator]
                # Loading a table's own stand-in changes nothing.
                state_dict[f"{prefix}tables.{name}.weight"] = table.weight

    def extra_repr(self) -> str:
        return "\n".join(
            f"{k}: {v.name!r}, mode={self.modes[k]!r}" for k, v in self.variables.items()
        )
