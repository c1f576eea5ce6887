"""What a variable is. The library defines and validates these, and a test holds the two alike."""

import json
import math
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, ClassVar

from sparsekv._arrays import as_integer, as_number, as_uint64
from sparsekv._errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True)
class _Settings:
    _type: ClassVar[str]
    _classes: ClassVar[dict[str, type["_Settings"]]] = {}

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls._type = kind
            cls._classes[kind] = cls

    def _fields(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Any:
        return cls(**fields)


@dataclass(frozen=True)
class Optimizer(_Settings):
    """The rule by which a store applies pushes. Settings and defaults are PyTorch's."""

    lr: float = 1e-3


@dataclass(frozen=True)
class SGD(Optimizer, kind="sgd"):
    """Plain gradient descent, with no state."""


@dataclass(frozen=True)
class _AdagradSettings(Optimizer):
    lr: float = 1e-2
    lr_decay: float = 0.0
    _: KW_ONLY
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True)
class Adagrad(_AdagradSettings, kind="adagrad"):
    """Keeps each weight's squared gradients in the column "sum"."""


@dataclass(frozen=True)
class RowwiseAdagrad(_AdagradSettings, kind="rowwise_adagrad"):
    """Adagrad with one "sum" for each row, which halves the memory. Sparse variables only."""


@dataclass(frozen=True)
class Adam(Optimizer, kind="adam"):
    """PyTorch's SparseAdam on a sparse variable, and its Adam on a dense one.

    Its columns are "exp_avg" and "exp_avg_sq".
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        try:
            first, second = self.betas
        except (TypeError, ValueError):
            raise ArgumentError(f"betas must be two numbers, not {self.betas!r}") from None
        object.__setattr__(self, "betas", (first, second))

    def _fields(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["beta1"], fields["beta2"] = fields.pop("betas")
        return fields

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Any:
        betas = fields.pop("beta1"), fields.pop("beta2")
        return cls(betas=betas, **fields)


@dataclass(frozen=True)
class Initializer(_Settings):
    """Gives a row its first value, which depends only on its key, the seed and the name."""


@dataclass(frozen=True)
class Constant(Initializer, kind="constant"):
    """Every weight starts at `value`."""

    value: float = 0.0


@dataclass(frozen=True)
class Uniform(Initializer, kind="uniform"):
    """Weights start evenly spread between `low` and `high`."""

    low: float = -0.01
    high: float = 0.01


@dataclass(frozen=True)
class Normal(Initializer, kind="normal"):
    """Weights start normally distributed, as those of nn.Embedding do."""

    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True)
class TruncatedNormal(Initializer, kind="truncated_normal"):
    """Normal, drawn again whenever it falls more than two `std` from the mean."""

    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True)
class Spec:
    """A variable's definition. Only a dense one has a `shape`, and its rows are blocks of it."""

    dim: int
    optimizer: Optimizer
    initializer: Initializer
    seed: int = 0
    shape: tuple[int, ...] | None = None


def encode_settings(settings: Any, base: type[_Settings]) -> dict[str, Any]:
    if not isinstance(settings, base) or not hasattr(settings, "_type"):
        kinds = [cls.__name__ for cls in base._classes.values() if issubclass(cls, base)]
        raise ArgumentTypeError(
            f"the {base.__name__.lower()} must be an instance of sparsekv's {', '.join(kinds)},"
            f" not {settings!r}"
        )
    encoded: dict[str, Any] = {"type": settings._type}
    for name, value in settings._fields().items():
        encoded[name] = as_number(value, name)
        if not math.isfinite(encoded[name]):
            raise ArgumentError(f"{settings._type}: {name} must be finite, not {value}")
    return encoded


def encode_optimizer(optimizer: Optimizer) -> str:
    return json.dumps(encode_settings(optimizer, Optimizer))


def encode_spec(spec: Spec) -> dict[str, Any]:
    """Of a sparse variable."""
    return {
        "dim": as_integer(spec.dim, "dim", 1, 2**31 - 1),
        "optimizer": encode_settings(spec.optimizer, Optimizer),
        "initializer": encode_settings(spec.initializer, Initializer),
        "seed": as_uint64(spec.seed, "seed"),
    }


def decode_spec(text: str) -> Spec:
    fields = json.loads(text)
    for name in ("optimizer", "initializer"):
        fields[name] = _Settings._classes[fields[name].pop("type")]._from_fields(fields[name])
    if "shape" in fields:
        fields["shape"] = tuple(fields["shape"])
    return Spec(**fields)
