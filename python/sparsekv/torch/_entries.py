"""The tensors that state_dict() gives for stored rows: copies, or references if they are large."""

import copy
import os
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

from sparsekv import _caches, _native
from sparsekv._errors import ArgumentError
from sparsekv._variables import Variable
from sparsekv.torch._opaque import Opaque
from sparsekv.torch._ranks import has_several_ranks

# In a checkpoint, this text and a variable's name take the place of each of its entries.
_MARKER = "sparsekv: the checkpoint has the rows of "

_copies = WeakIdKeyDictionary()  # From each live entry to its _Copy.


def limit_bytes() -> int:
    """The most that one state_dict() or one deep copy takes out of the stores."""
    return _native.parse_size(os.environ.get("SPARSEKV_STATE_DICT_LIMIT", "1GiB"))


def describe_limit() -> str:
    return f"the limit of {limit_bytes() / 2**20:g} MiB (SPARSEKV_STATE_DICT_LIMIT)"


class _Copy:
    """Tells whether an entry has been written to, even once the entry is gone."""

    def __init__(
        self, variable: Variable, array: NDArray[Any], trained_since: Callable[[], bool]
    ) -> None:
        self.variable, self.bytes, self.trained_since = variable, array.nbytes, trained_since
        self.written = False
        self.searched = False  # Its bytes have been compared since the entry was made.
        self._checksum = zlib.crc32(array.data)
        self._array: NDArray[Any] | None = array

    def watch(self, entry: torch.Tensor) -> None:
        self._entry = weakref.ref(entry)

    def check(self, search: bool) -> bool:
        """Returns `written`. Only a search, which reads every byte, finds a write through .data."""
        if (entry := self._entry()) is not None and entry._version:
            self.written = True
        if search and not self.written and (array := self._array) is not None:
            self.written, self.searched = zlib.crc32(array.data) != self._checksum, True
        return self.written

    def release(self) -> None:
        self.check(search=True)
        self._array = None

    @property
    def released(self) -> bool:
        return self._array is None


class Copies:
    """The entries that one table or optimizer has given out.

    In PyTorch, writing into an entry changes the model. Ours are copies, so the write is lost
    unless the state is then loaded. `check` makes that an error.
    """

    def __init__(self) -> None:
        self._watched: list[_Copy] = []
        self.steps = 0  # The optimizer counts its steps here.

    def _watch_steps(self) -> Callable[[], bool]:
        steps, copies = self.steps, weakref.ref(self)
        return lambda: getattr(copies(), "steps", steps) != steps

    def reference(self, variable: Variable, shape: tuple[int, ...]) -> "Reference":
        reference = Reference.to_rows_of(variable, shape)
        reference.trained_since = self._watch_steps()
        return reference

    def entry(self, variable: Variable, array: NDArray[Any]) -> torch.Tensor:
        """Returns the array, which nothing else may use, as a plain tensor."""
        record, view = _Copy(variable, array, self._watch_steps()), array.view()
        # The view lives as long as any tensor that shares the entry's memory.
        weakref.finalize(view, record.release).atexit = False
        with torch.inference_mode(False):
            entry = torch.from_numpy(view)
        record.watch(entry)
        _copies[entry] = record
        self._watched = [*self._watched, record]
        return entry

    def check(self) -> None:
        if not self._watched:
            return
        written = [each for each in self._watched if each.check(search=not each.searched)]
        self._watched = [each for each in self._watched if not (each.written or each.released)]
        if written:
            raise ArgumentError(
                f'variable "{written[0].variable.name}": an entry of a state_dict() was changed in'
                " place. Entries are copies of the store's rows, so the rows are as they were. To"
                " change them, pass the state to load_state_dict; to leave them, change a clone"
            )

    def forget(self) -> None:
        """Call it when a state is loaded, since that is how changed entries take effect."""
        self._watched = []


def _stamp(variable: Variable) -> tuple[int, int | None]:
    """Returns a value that changes when the variable does."""
    store = variable._store
    _caches.write_back(store, variable.name)
    # Other ranks may take steps at any time, and those are no reason to refuse a state.
    steps = None if has_several_ranks(store) else store._rows.fetch(variable.name).steps
    return store._rows.changes[variable.name], steps


class Reference(Opaque):
    """An entry that holds no rows. It means the variable as it was when the entry was made."""

    variable: Variable
    _made_at: tuple[int, int | None]
    _size: tuple[int, ...]
    trained_since: Callable[[], bool]

    @staticmethod
    def to_rows_of(variable: Variable, shape: tuple[int, ...] = (0,)) -> "Reference":
        reference = torch.empty(0, device="cpu").as_subclass(Reference)
        reference.variable, reference._made_at, reference._size = variable, _stamp(variable), shape
        reference.trained_since = lambda: False
        return reference

    def _shape(self) -> tuple[int, ...]:
        return self._size

    def _placement(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device="cpu")

    def _special(self, name: str) -> Any:
        return self if name in ("detach", "data", "to", "cpu", "contiguous") else None

    def _refusal(self, name: str) -> str:
        return (
            f'variable "{self.variable.name}": this state holds none of its rows, as {name} would'
            f" need. They are above {describe_limit()} for one state_dict(), or came from"
            " load_checkpoint. Save the state with sparsekv.torch.save_checkpoint"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the rows of {self.variable.name!r}, which stay in the store>"


def _same_rows(one: Variable, other: Variable) -> bool:
    return one.name == other.name and one._store._innermost is other._store._innermost


def is_loaded_already(variable: Variable, entries: Iterable[Any]) -> bool:
    """Returns whether the entries refer to the variable as it is now, and False if they have rows.

    Raises if they refer to anything else.
    """
    for entry in entries:
        if isinstance(entry, str) and entry.startswith(_MARKER):
            problem = "was written by save_checkpoint, so read it with load_checkpoint"
        elif not isinstance(entry, Reference):
            continue
        elif not _same_rows(entry.variable, variable):
            problem = f'refers to "{entry.variable.name}" of {entry.variable.store!r}'
        elif entry._made_at != _stamp(entry.variable):
            problem = "the variable has changed since"
        else:
            return True
        raise ArgumentError(
            f'variable "{variable.name}": the state holds no rows, and {problem}. To go back to'
            " earlier rows, use sparsekv.torch.save_checkpoint and load_checkpoint"
        )
    return False


def is_left_behind(variable: Variable, entry: Any) -> bool:
    """Whether state_dict() gave this very tensor for the variable, before a later step."""
    if type(entry) is not torch.Tensor or entry not in _copies:
        return False
    record = _copies[entry]
    return record.variable == variable and record.trained_since() and not record.check(search=True)


def variable_of(value: Any) -> Variable | None:
    """Returns the variable that a value of a state is an entry of, if any."""
    if isinstance(value, Reference):
        return value.variable
    return _copies[value].variable if isinstance(value, torch.Tensor) and value in _copies else None


def bytes_copied(values: Iterable[Any]) -> int:
    """Returns the size of the entries among these values."""
    found = {_copies[each] for each in values if type(each) is torch.Tensor and each in _copies}
    return sum(record.bytes for record in found)


def note_written(entry: torch.Tensor) -> None:
    """For code that puts a new tensor in an entry's place, where PyTorch would write into it."""
    if entry in _copies:
        _copies[entry].written = True


def _replace_values(state: Any, replace: Callable[[Any], Any]) -> Any:
    """Returns a copy of nested dicts, lists and tuples, with each other value replaced."""
    if isinstance(state, dict):
        result = copy.copy(state)  # Keeps the class, and a state_dict's `_metadata`.
        for key, value in state.items():
            if (new := _replace_values(value, replace)) is not value:
                result[key] = new
        return result
    if type(state) in (list, tuple):
        return type(state)(_replace_values(value, replace) for value in state)
    return replace(state)


def with_markers(state: Any, store: Any) -> Any:
    """Returns the state without the rows that a save of the store will have."""

    def marker(value: Any) -> Any:
        variable = variable_of(value)
        if variable is None or variable._store._innermost is not store._innermost:
            return value
        if not isinstance(value, Reference) and _copies[value].check(search=True):
            return value  # The store does not have these values.
        if (value if isinstance(value, Reference) else _copies[value]).trained_since():
            raise ArgumentError(
                f'variable "{variable.name}" has been trained since this state was taken, so the'
                " save would mix old and new. Take the state just before saving, or to keep an"
                " earlier one, deep copy it"
            )
        return _MARKER + variable.name

    return _replace_values(state, marker)


def with_references(state: Any, store: Any) -> Any:
    """Undoes with_markers, once the store has loaded the save."""
    made: dict[str, Reference] = {}

    def reference(value: Any) -> Any:
        if not isinstance(value, str) or not value.startswith(_MARKER):
            return value
        if (name := value.removeprefix(_MARKER)) not in made:
            made[name] = Reference.to_rows_of(Variable(store, name))
        return made[name]

    return _replace_values(state, reference)
