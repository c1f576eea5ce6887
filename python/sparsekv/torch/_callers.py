"""Finds out which part of PyTorch is calling, in the few places where it offers no hook."""

import sys
import traceback
from types import FrameType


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


def is_called_by_dcp() -> bool:
    """Whether get_state_dict or set_state_dict of torch.distributed.checkpoint led here."""
    return any(
        frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        for frame, _ in traceback.walk_stack(None)
    )
