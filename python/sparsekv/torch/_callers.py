"""Finds out which part of PyTorch is calling, in the few places where it offers no hook."""

import sys
import traceback
from types import FrameType

import torch


def outermost_frame(module: str | tuple[str, ...], depth: int = 1) -> FrameType | None:
    """Returns the call into `module` that led here, or None if other code did.

    `module` is the start of a module's name, or several.
    With depth=1, "here" is the function that asks.
    """
    found = None
    frame: FrameType | None = sys._getframe(depth + 1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(module):
        found, frame = frame, frame.f_back
    return found


def clipping_call() -> FrameType | None:
    """Returns the call of clip_grad_norm_, or the like, that called the function that asks."""
    return outermost_frame("torch.nn.utils.clip_grad", depth=2)


def _is_called_by(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(None))


def is_called_by_dcp() -> bool:
    """Whether get_state_dict or set_state_dict of torch.distributed.checkpoint led here."""
    return _is_called_by("torch.distributed.checkpoint.state_dict")


@torch.compiler.assume_constant_result
def is_called_by_export() -> bool:
    """Whether torch.export led here. The compiler runs this function, and does not trace it.

    PyTorch 2.6 lacks torch.compiler.is_exporting, and in 2.11 that is true in all compiled code.
    """
    return _is_called_by("torch.export._trace")
