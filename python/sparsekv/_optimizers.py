"""The rules by which a store applies pushes. docs/optimizers.md has the formulas."""

from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING

from sparsekv._settings import Settings

_Bounds = tuple[float, float] | None


class Optimizer(Settings):
    """The rule by which a store applies pushes.

    An optimizer that PyTorch also has takes the same settings as there.

    Momentum and weight decay act on pushed rows only. Each push ends by clamping its rows to
    `weight_bounds`.
    """

    if TYPE_CHECKING:
        lr: float = 0.0


class SGD(Optimizer, kind="sgd"):
    """Gradient descent. With momentum it keeps the column "momentum_buffer"."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    weight_bounds: _Bounds = field(default=None, kw_only=True)


class _AdagradSettings(Optimizer):
    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    weight_bounds: _Bounds = field(default=None, kw_only=True)


class Adagrad(_AdagradSettings, kind="adagrad"):
    """Keeps each weight's squared gradients in the column "sum"."""


class RowwiseAdagrad(_AdagradSettings, kind="rowwise_adagrad"):
    """Adagrad with one "sum" for each row, which halves the memory. Sparse variables only."""


class _AdamSettings(Optimizer):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_bounds: _Bounds = field(default=None, kw_only=True)


class Adam(_AdamSettings, kind="adam"):
    """PyTorch's SparseAdam on a sparse variable, and its Adam on a dense one.

    Its columns are "exp_avg" and "exp_avg_sq".
    """

    weight_decay: float = 0.0


class AdamW(_AdamSettings, kind="adamw"):
    """Adam whose weight decay bypasses the moments."""

    weight_decay: float = 1e-2


class FTRL(Optimizer, kind="ftrl"):
    """FTRL-Proximal, whose `l1` drives weights to exactly zero. Columns: "linear" and "sum"."""

    lr: float = 1e-2
    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1
    weight_bounds: _Bounds = None


class _PaddleAdagradSettings(Optimizer):
    lr: float = 0.05
    initial_g2sum: float = 3.0
    weight_bounds: _Bounds = field(default=None, kw_only=True)


class PaddleAdagrad(_PaddleAdagradSettings, kind="paddle_adagrad"):
    """PaddlePaddle's SparseAdaGradSGDRule, with one "g2sum" for each row."""


class PaddleStdAdagrad(_PaddleAdagradSettings, kind="paddle_std_adagrad"):
    """PaddlePaddle's StdAdaGradSGDRule, with a "g2sum" for each weight."""


class PaddleAdagradV2(Optimizer, kind="paddle_adagrad_v2"):
    """PaddlePaddle's SparseAdaGradV2SGDRule, with one "g2sum" for each row."""

    lr: float = 0.05
    weight_bounds: _Bounds = field(default=None, kw_only=True)


class PaddleAdam(_AdamSettings, kind="paddle_adam"):
    """PaddlePaddle's SparseAdamSGDRule, which corrects each row by its own number of pushes."""


class PaddleSharedAdam(_AdamSettings, kind="paddle_shared_adam"):
    """PaddleAdam with one pair of moments for each row."""


class AdamD2Sum(Optimizer, kind="adam_d2sum"):
    """PaddlePaddle's dense rule of that name. Columns: "d2sum", "g2sum" and "moment"."""

    lr: float = 5e-6
    _: KW_ONLY
    ada_decay: float = 0.9999
    mom_decay: float = 0.99
    eps: float = 1e-8
    weight_bounds: _Bounds = None


class Summary(Optimizer, kind="summary"):
    """A decaying sum of what is pushed to a dense variable. It has no learning rate."""

    decay: float = field(default=0.999999, kw_only=True)
