"""The options of a dump or a load, and the errors that name them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

from sparsekv import _native
from sparsekv._arrays import PathLike, as_integer, as_path, as_text, choose
from sparsekv._errors import ArgumentError

KeyKind: TypeAlias = Literal["id", "text"]

# The library's messages name the command's flags, and sometimes a value after them.
_FLAG = re.compile(
    r"(?<= )--(keys|key-column|keep-first|names|source|format|shards)\b"
    r'(?: ("[^"]*"|\d+|text|none|glove|csv|paddle-double)(?![\w-]))?'
)


@dataclass(frozen=True)
class FileOptions:
    format: str | None = None
    keys: KeyKind | None = None
    key_column: str | int | None = None
    source: str | None = None
    keep_first: bool = False
    names: PathLike | None = None
    scratch: PathLike | None = None
    shards: int | None = None

    @property
    def text_keys(self) -> bool:
        return self.names is not None if self.keys is None else self.keys == "text"

    def native(self) -> _native.FileOptions:
        formats = {name: name for name in _native.file_formats} | {"parquet": "", "torch": ""}
        column = str(self.key_column) if isinstance(self.key_column, int) else self.key_column
        return _native.FileOptions(
            "" if self.format is None else choose(self.format, "format", formats),
            "" if self.keys is None else choose(self.keys, "keys", {"id": "id", "text": "text"}),
            "" if column is None else as_text(column, "key_column"),
            "" if self.source is None else as_text(self.source, "source"),
            bool(self.keep_first),
            b"" if self.names is None else as_path(self.names),
            b"" if self.scratch is None else as_path(self.scratch),
            0 if self.shards is None else as_integer(self.shards, "shards", 1, 2**31),
        )


def _as_keyword(flag: re.Match[str]) -> str:
    name, value = flag[1].replace("-", "_"), flag[2]
    if value is None:
        return "keep_first=True" if name == "keep_first" else f"{name}="
    return f"{name}={value}" if value.isdigit() or value[0] == '"' else f'{name}="{value}"'


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Makes an error's advice name Python's keywords, such as keys="text" for --keys text."""
    try:
        yield
    except ArgumentError as error:
        raise type(error)(_FLAG.sub(_as_keyword, str(error))) from None


@contextmanager
def naming_file(path: os.PathLike[str], separator: str = ": ") -> Iterator[None]:
    """Puts the file's name before the error of a rule that does not know it."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{os.fspath(path)}{separator}{error}") from None
