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
class BackgroundError:
    """The failures of one task that a store does by itself, and keeps retrying.

    `count` is how many attempts have failed, and `message` is the last failure's. `ongoing` is true
    until an attempt succeeds.
    """

    count: int
    ongoing: bool
    message: str


@dataclass(frozen=True, kw_only=True)
class StoreStats:
    """A store's variables by name, and its sizes. A client adds up its servers.

    `background_errors` has each task that has failed since the store was opened: "recovery_point",
    "eviction", "log_sync", "compaction", "cleanup" or "follow".
    """

    variables: dict[str, VariableStats]
    memory_bytes: int
    budget_bytes: int
    disk_bytes: int
    log_bytes: int
    background_errors: dict[str, BackgroundError]


@dataclass(frozen=True, kw_only=True)
class SaveResult:
    """What a save wrote.

    `fallbacks` has a reason for each variable that an incremental save had to write in full.
    `partial_writes` counts the writes that the save has from only some of their servers, since a
    client died or gave up in the middle of them.
    """

    rows_written: int
    bytes_written: int
    fallbacks: list[str]
    partial_writes: int = 0


def decode_stats(fields: dict[str, Any]) -> StoreStats:
    variables = {
        variable["name"]: VariableStats(**variable | {"spec": decode_spec(variable["spec"])})
        for variable in fields["variables"]
    }
    fields["variables"] = variables
    fields["background_errors"] = {
        task: BackgroundError(
            count=count, ongoing=ongoing, message=message.decode(errors="backslashreplace")
        )
        for task, (count, ongoing, message) in fields["background_errors"].items()
    }
    return StoreStats(**fields)
