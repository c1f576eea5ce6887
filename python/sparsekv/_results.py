"""What a store reports."""

from dataclasses import dataclass
from typing import Any

from sparsekv._spec import Spec, decode_spec


@dataclass(frozen=True, kw_only=True)
class VariableStats:
    """One variable. `columns` gives the width of "weights", and of each state and counter."""

    name: str
    spec: Spec
    columns: dict[str, int]
    steps: int
    rows: int
    rows_in_memory: int
    memory_bytes: int
    disk_lookups: int
    waiting_keys: int
    clock: int


@dataclass(frozen=True, kw_only=True)
class StoreStats:
    """A store's variables by name, and its sizes. A client adds up its servers."""

    variables: dict[str, VariableStats]
    memory_bytes: int
    budget_bytes: int
    disk_bytes: int
    log_bytes: int


@dataclass(frozen=True, kw_only=True)
class SaveResult:
    """`fallbacks` says why, for each variable that an incremental save wrote in full."""

    rows_written: int
    bytes_written: int
    fallbacks: list[str]


def decode_stats(fields: dict[str, Any]) -> StoreStats:
    variables = {
        variable["name"]: VariableStats(**variable | {"spec": decode_spec(variable["spec"])})
        for variable in fields["variables"]
    }
    fields["variables"] = variables
    return StoreStats(**fields)
