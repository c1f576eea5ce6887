"""Dumps and loads of other systems' formats."""

import os
import tempfile
from pathlib import Path
from typing import Literal, TypeAlias

from sparsekv import _native
from sparsekv._arrays import PathLike, as_integer, as_path, choose
from sparsekv._errors import FileError
from sparsekv._store_base import StoreBase

KeyKind: TypeAlias = Literal["id", "text"]


def _options(
    format: str | None, text_keys: bool, scratch: PathLike | None, shards: int = 1
) -> _native.FileOptions:
    formats = {name: name for name in [*_native.file_formats, "parquet"]}
    return _native.FileOptions(
        "" if format is None else choose(format, "format", formats),
        text_keys,
        b"" if scratch is None else as_path(scratch),
        as_integer(shards, "shards", 1, 2**31),
    )


def _local_file(path: PathLike) -> Path:
    """Returns an absolute path, since pyarrow may take a relative one with a colon for a URL."""
    return Path(os.fsdecode(as_path(path))).absolute()


def _is_parquet(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False


def dump(
    store: StoreBase,
    name: str,
    path: PathLike,
    format: str | None,
    scratch: PathLike | None,
    shards: int,
) -> int:
    file = _local_file(path)
    if format == "parquet" or (format is None and file.suffix.lower() == ".parquet"):
        from sparsekv import _parquet  # Here, since it needs pyarrow, which is optional.

        return _parquet.write(store._rows, name, file)
    options = _options(format, False, scratch, shards)
    return store._native.dump(name, as_path(path), options)


def load(
    store: StoreBase,
    name: str,
    path: PathLike,
    format: str | None,
    keys: KeyKind,
    scratch: PathLike | None,
) -> None:
    text_keys = choose(keys, "keys", {"id": False, "text": True})
    file = _local_file(path)
    if format == "parquet" or (
        format is None and (file.suffix.lower() == ".parquet" or _is_parquet(file))
    ):
        from sparsekv import _parquet  # Here, since it needs pyarrow, which is optional.

        parent = None if scratch is None else os.fsdecode(as_path(scratch))
        if parent is not None and not os.path.isdir(parent):
            raise FileError(f"scratch must be a directory, and {parent} is none")
        # The C++ library cannot read Parquet, so it loads a copy in .npy format.
        with tempfile.TemporaryDirectory(dir=parent) as directory:
            copy = Path(directory) / "rows.npy"
            _parquet.convert_to_npy(file, copy, text_keys)
            with _parquet.naming_errors(file, copy):
                store._native.load_file(name, as_path(copy), _options("npy", False, scratch))
    else:
        store._native.load_file(name, as_path(path), _options(format, text_keys, scratch))
