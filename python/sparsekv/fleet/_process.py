"""What fleet.init() has set up for this process."""

from sparsekv import _native
from sparsekv._errors import Error

role: _native.Role | None = None  # Still set after fleet.stop().
fleet: _native.Fleet | None = None


def get_role() -> _native.Role:
    if role is None:
        raise Error("call fleet.init() first")
    return role


def get_fleet() -> _native.Fleet:
    if fleet is None:
        raise Error("call fleet.init() first")
    return fleet
