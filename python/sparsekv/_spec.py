"""A variable's spec, and the settings in it.

These classes mirror include/sparsekv/spec.h. A test checks that their names and defaults match.
"""

import json
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

from sparsekv import _native
from sparsekv._arrays import as_integer, as_uint64, choose
from sparsekv._optimizers import Optimizer
from sparsekv._settings import Settings, decode_settings, encode_settings

DType: TypeAlias = Literal["float32", "float16", "bfloat16", "int8"]


class Initializer(Settings):
    """Gives a row its first value, which depends only on its key, the seed and the name."""


class Constant(Initializer, kind="constant"):
    """Every weight starts at `value`."""

    value: float = 0.0


class Uniform(Initializer, kind="uniform"):
    """Weights start evenly spread between `low` and `high`."""

    low: float = -0.01
    high: float = 0.01


class Normal(Initializer, kind="normal"):
    """Weights start normally distributed, as those of nn.Embedding do."""

    mean: float = 0.0
    std: float = 1.0


class TruncatedNormal(Initializer, kind="truncated_normal"):
    """Normal, drawn again whenever it falls more than two `std` from the mean."""

    mean: float = 0.0
    std: float = 1.0


class Admission(Settings):
    """When a key gains its row. Until then it reads as missing, and its gradients are dropped.

    The push that admits a key is applied. `assign` and `add` admit at once.
    """


class MinCount(Admission, kind="min_count"):
    """Admits a key once `n` occurrences of it have been pushed. Column: "count"."""

    n: int = 1


class Probability(Admission, kind="probability"):
    """Each push admits each new key with chance `p`, drawn from the seed, the key and the step."""

    p: float = 1.0


class Idle(Settings, kind="idle"):
    """Expiry: `shrink` drops the keys that have not been written for `periods` periods.

    The column "age" counts the periods since a key's last write. A key written in the period that
    has just ended is always kept, so periods=1 acts as periods=2.
    """

    periods: int = 1


class ClickThrough(Settings, kind="click_through"):
    """Rows that count shows and clicks. A row has only its first weight until its score is high.

    The score is (show - click) * nonclk_coeff + click * click_coeff. The columns are "show",
    "click", "age", "extended", and the first weight's state under "embed_". A row whose weights
    were assigned or loaded has 30 periods in which to earn a score.

    Args:
        embedx_threshold: The score at which a row gains the rest of its weights.
        show_click_decay_rate: What each period of `shrink` multiplies the counts by.
        delete_threshold: `shrink` drops the rows that score less than this after the decay.
        show_scale: Has PaddlePaddle's Adagrads divide each gradient by the shows pushed with it.
        embed_optimizer: The first weight's optimizer. The default is the variable's.
    """

    _: KW_ONLY
    embedx_threshold: float = 10.0
    nonclk_coeff: float = 0.1
    click_coeff: float = 1.0
    show_click_decay_rate: float = 0.98
    delete_threshold: float = 0.8
    show_scale: bool = True
    embed_optimizer: Optimizer | None = field(default=None, metadata={"base": Optimizer})


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A variable's definition. Only a dense variable has a `shape`; its rows are blocks of it."""

    dim: int
    optimizer: Optimizer
    initializer: Initializer
    seed: int = 0
    shape: tuple[int, ...] | None = None
    dtype: DType = "float32"
    admission: Admission | None = None
    expiry: Idle | None = None
    accessor: ClickThrough | None = None


_OPTIONAL_FIELDS = {"admission": Admission, "expiry": Idle, "accessor": ClickThrough}


def encode_field(name: str, settings: Any) -> dict[str, Any] | None:
    """Returns the JSON form of the spec's optimizer, admission, expiry or accessor."""
    if name == "optimizer":
        return encode_settings(settings, Optimizer)
    return None if settings is None else encode_settings(settings, _OPTIONAL_FIELDS[name])


def encode_spec(spec: Spec) -> dict[str, Any]:
    """Returns the JSON form of a sparse variable's spec."""
    return {
        "dim": as_integer(spec.dim, "dim", 1, 2**31 - 1),
        "initializer": encode_settings(spec.initializer, Initializer),
        "seed": as_uint64(spec.seed, "seed"),
        "dtype": choose(spec.dtype, "dtype", _native.DType.__members__).name,
        **{
            name: encode_field(name, getattr(spec, name))
            for name in ("optimizer", *_OPTIONAL_FIELDS)
        },
    }


def decode_spec(text: str) -> Spec:
    given = {
        k: decode_settings(v) if isinstance(v, dict) else v for k, v in json.loads(text).items()
    }
    if "shape" in given:
        given["shape"] = tuple(given["shape"])
    return Spec(**given)
