"""The counterparts of TorchRec's EmbeddingBagCollection and EmbeddingCollection.

They have TorchRec's interfaces as bases, and not its own collections, so that its tools do not
shard or replace them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_configs import (
    EmbeddingBagConfig,
    EmbeddingConfig,
    pooling_type_to_str,
)
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
    get_embedding_names_by_table,
)
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._optimizers import Optimizer
from sparsekv._store import Store
from sparsekv.torch._bags import BagArguments, split_jagged
from sparsekv.torch._jagged import pool_jagged
from sparsekv.torch._modules import Embedding, EmbeddingBag, look_up_all
from sparsekv.torchrec._configs import variables_of
from sparsekv.torchrec._fused import KeyedSparseOptimizer


def _slots_for(configs: list[Any], kind: type[Any]) -> nn.ModuleDict:
    """Checks the configs, and returns a ModuleDict that has their names and no modules yet."""
    slots = nn.ModuleDict()
    for config in configs:
        if not isinstance(config, kind):
            raise ArgumentTypeError(f"each table must be an {kind.__name__}, not {config!r}")
        if config.name in slots:
            raise ArgumentError(f'two tables have the name "{config.name}"')
        try:
            slots.add_module(config.name, None)
        except KeyError as error:
            raise ArgumentError(f'no table can have the name "{config.name}": {error}') from None
        # TorchRec's models read this default from the config.
        config.feature_names = config.feature_names or [config.name]
    return slots


def _as_jagged(features: Any) -> KeyedJaggedTensor:
    """Takes a KeyedJaggedTensor or a TensorDict."""
    if isinstance(features, torch.fx.Proxy):
        raise ArgumentError(
            "torch.fx cannot trace a collection whose tables are in a store; make it a leaf module,"
            " or trace sparsekv.torch.materialize(model)"
        )
    return maybe_td_to_kjt(features)


def _needs_own_call(table: nn.Module) -> bool:
    """Whether a lookup that bypassed the module's forward would skip the user's code."""
    if type(table) is not Embedding and type(table) is not EmbeddingBag:
        return True
    forward_hooks = len(table._forward_pre_hooks) + len(table._forward_hooks)
    return forward_hooks + len(table._backward_pre_hooks) + len(table._backward_hooks) > 0


class _Collection(FusedOptimizerModule, nn.Module):
    def _start(self, configs: list[Any], device: torch.device | str | None) -> None:
        """Sets the attributes that both kinds of collection have."""
        self._configs = configs
        names = get_embedding_names_by_table(configs)
        # For each output, in order: its name, its table's and its feature's.
        self._outputs: list[tuple[str, str, str]] = [
            (name, config.name, feature)
            for config, its_names in zip(configs, names, strict=True)
            for name, feature in zip(its_names, config.feature_names, strict=True)
        ]
        self._fused: KeyedSparseOptimizer | None = None
        self._device = torch.device("cpu")
        # The meta device asks for no allocation, and there is none anyway.
        if device is not None and torch.device(device).type != "meta":
            self._device = torch.device(device)
            self.to(device)

    def _tables(self) -> nn.ModuleDict:
        raise NotImplementedError

    def _select(self, given: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Returns each output's table, and its feature's part of `given`."""
        for _, _, feature in self._outputs:
            if feature not in given:
                raise ArgumentError(f'the feature "{feature}" is not among {list(given)}')
        return [(self._tables()[table], given[feature]) for _, table, feature in self._outputs]

    def __getstate__(self) -> dict[str, Any]:
        # An optimizer cannot be copied, so a copy of the module makes its own.
        return {**super().__getstate__(), "_fused": None}  # type: ignore[no-untyped-call]

    @property
    def device(self) -> torch.device:
        """The device that it was built for, as in TorchRec."""
        return self._device

    @property
    def fused_optimizer(self) -> KeyedSparseOptimizer:
        """The tables' optimizer, for TorchRec's CombinedOptimizer. It must be stepped."""
        if self._fused is None:
            self._fused = KeyedSparseOptimizer(self._tables())
        return self._fused

    def reset_parameters(self) -> None:
        """Refused, since other processes may be using the rows."""
        raise ArgumentError(
            "a stored table cannot draw its rows again; drop the store's variables, and build the"
            " collection again"
        )


class EmbeddingBagCollection(_Collection, EmbeddingBagCollectionInterface):
    """TorchRec's EmbeddingBagCollection, with one round trip to the store for all of its tables.

    Each table is the variable of its config's name, and has no rows until they are trained or
    loaded. Any integer is a key. A SparseOptimizer, or `fused_optimizer`, trains the tables.

    Args:
        tables: The configs. `data_type` is how rows are stored. An `init_fn` must fill the table
            with a uniform, normal or constant value.
        is_weighted: Whether to apply the features' weights.
        device: Where the outputs go. With the CPU or "meta", they go to the features' device.
        store: A LargeScaleKV, a client or a Communicator.
        optimizer: The store's optimizer, for all tables or by name. Without one, the store must
            have the variables already.
        options: For create_sparse, such as seed, initializer and admission.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        store: Store,
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        configs = list(tables)
        self.embedding_bags = _slots_for(configs, EmbeddingBagConfig)
        modes = [pooling_type_to_str(config.pooling) for config in configs]
        variables = variables_of(configs, store, optimizer, options)
        for config, mode in zip(configs, modes, strict=True):
            self.embedding_bags[config.name] = EmbeddingBag(
                variables[config.name],
                mode,
                num_embeddings=config.num_embeddings,
                include_last_offset=True,
            )
        self._is_weighted = is_weighted
        self._start(configs, device)

    def _tables(self) -> nn.ModuleDict:
        return self.embedding_bags

    def _pool_apart(self, features: KeyedJaggedTensor, own_calls: bool) -> list[torch.Tensor]:
        if not own_calls:
            wanted = self._select(split_jagged(features, self._is_weighted))
            return look_up_all([(table, bags, table.mode) for table, bags in wanted])
        return [
            table(
                input=feature.values(),
                offsets=feature.offsets(),
                per_sample_weights=feature.weights() if self._is_weighted else None,
            )
            for table, feature in self._select(features.to_dict())
        ]

    def _pool(self, features: KeyedJaggedTensor, widths: list[int]) -> torch.Tensor:
        tables: Any = self.embedding_bags._modules
        own_calls = any(map(_needs_own_call, tables.values()))
        # Inverse indices say which of a feature's distinct bags each example has.
        inverse = features.inverse_indices_or_none()
        has_inverse = inverse is not None and inverse[1].numel() > 0
        if not own_calls and not has_inverse and not torch.compiler.is_dynamo_compiling():
            outputs = [
                (tables[table], feature, width)
                for (_, table, feature), width in zip(self._outputs, widths, strict=True)
            ]
            if (joined := pool_jagged(outputs, features, self._is_weighted)) is not None:
                return joined
        pooled = self._pool_apart(features, own_calls)
        if has_inverse:
            places = self._select(dict(zip(inverse[0], inverse[1].unbind(), strict=True)))
            pooled = [
                each.index_select(0, its_places.to(each.device))
                for each, (_, its_places) in zip(pooled, places, strict=True)
            ]
        return torch.cat([each.float() for each in pooled], dim=1)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Pools each feature's bags. A feature of several tables is named `feature@table`."""
        widths = [config.embedding_dim for config in self._configs for _ in config.feature_names]
        return KeyedTensor(
            keys=[name for name, _, _ in self._outputs],
            length_per_key=widths,
            values=self._pool(_as_jagged(features), widths),
        )

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        """Returns the tables' configs."""
        return self._configs

    def is_weighted(self) -> bool:
        """Returns whether the features' weights are applied."""
        return self._is_weighted


class EmbeddingCollection(_Collection, EmbeddingCollectionInterface):
    """TorchRec's EmbeddingCollection, with one round trip to the store for all of its tables.

    With `need_indices`, each output has its keys as its weights. The tables must have one dim. See
    EmbeddingBagCollection for the other arguments.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        *,
        store: Store,
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        configs = list(tables)
        self.embeddings = _slots_for(configs, EmbeddingConfig)
        dims = {config.name: config.embedding_dim for config in configs}
        if len(set(dims.values())) > 1:
            raise ArgumentError(f"an EmbeddingCollection's tables must have one dim, not {dims}")
        variables = variables_of(configs, store, optimizer, options)
        for config in configs:
            self.embeddings[config.name] = Embedding(
                variables[config.name], num_embeddings=config.num_embeddings
            )
        self._need_indices = need_indices
        self._start(configs, device)

    def _tables(self) -> nn.ModuleDict:
        return self.embeddings

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """Returns each feature's rows. A feature of several tables is named `feature@table`."""
        wanted = self._select(_as_jagged(features).to_dict())
        if any(_needs_own_call(table) for table in self.embeddings.values()):
            rows = [table(input=feature.values()) for table, feature in wanted]
        else:
            rows = look_up_all([(table, BagArguments(f.values()), None) for table, f in wanted])
        return {
            name: JaggedTensor(
                values=its_rows.float(),
                lengths=feature.lengths(),
                weights=feature.values() if self._need_indices else None,
            )
            for (name, _, _), (_, feature), its_rows in zip(
                self._outputs, wanted, rows, strict=True
            )
        }

    def embedding_configs(self) -> list[EmbeddingConfig]:
        """Returns the tables' configs."""
        return self._configs

    def need_indices(self) -> bool:
        """Returns whether each output has its keys as its weights."""
        return self._need_indices

    def embedding_dim(self) -> int:
        """Returns the dim that all of the tables have, or -1 if there are none."""
        return int(self._configs[0].embedding_dim) if self._configs else -1

    def embedding_names_by_table(self) -> list[list[str]]:
        """Returns the names of each table's outputs."""
        return [[name for name, table, _ in self._outputs if table == k] for k in self.embeddings]
