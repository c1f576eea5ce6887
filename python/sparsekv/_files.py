"""Dumps and loads of other systems' formats."""

import os
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from sparsekv import _native
from sparsekv._arrays import PathLike, as_path
from sparsekv._errors import ArgumentError, Error, FileError
from sparsekv._file_options import FileOptions, naming_keywords
from sparsekv._logging import logger
from sparsekv._store_base import StoreBase

# What torch.save wrote before it used zip archives.
_OLD_TORCH_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9c"


def _local_file(path: PathLike) -> Path:
    """Returns an absolute path, since pyarrow may take a relative one with a colon for a URL."""
    return Path(os.fsdecode(as_path(path))).absolute()


def _python_format(path: Path) -> str | None:
    """Returns "parquet" or "torch" for those formats, which the library cannot read."""
    if path.suffix.lower() == ".parquet":
        return "parquet"
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(len(_OLD_TORCH_MAGIC))
        if start.startswith(b"PK\3\4"):
            with zipfile.ZipFile(path) as archive:
                return "torch" if any(n.endswith("/data.pkl") for n in archive.namelist()) else None
    except (OSError, zipfile.BadZipFile):
        return None  # The library reports it.
    if start == _OLD_TORCH_MAGIC:
        return "torch"
    return "parquet" if start.startswith(b"PAR1\x15") else None


def dump(store: StoreBase, name: str, path: PathLike, options: FileOptions) -> int:
    file, native = _local_file(path), options.native()
    if options.format == "torch":
        raise ArgumentError("that format can only be read")
    if (options.format or file.suffix.lower().removeprefix(".")) != "parquet":
        with naming_keywords():
            return store._native.dump(name, as_path(path), native)
    if options.shards is not None:
        raise ArgumentError("shards= does not apply to this format")
    from sparsekv import _parquet  # Here, since it needs pyarrow, which is optional.

    names = None if options.names is None else _native.read_names(as_path(options.names))
    return _parquet.write(store._rows, name, file, names)


def _load_copy(
    store: StoreBase, name: str, path: Path, parts: list[Path], options: FileOptions
) -> tuple[int, str]:
    """Loads a format that only Python can read, through a copy in .npy format."""
    parent = None if options.scratch is None else os.fsdecode(as_path(options.scratch))
    if parent is not None and not os.path.isdir(parent):
        raise FileError(f"scratch must be a directory, and {parent} is not one")
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        copy = Path(directory) / "rows.npy"
        keys_copy = copy.with_suffix(".keys.npy")
        # These are imported here, since they need optional packages.
        if options.format == "parquet":
            from sparsekv import _parquet

            description = _parquet.convert_to_npy(parts, copy, keys_copy, options)
        else:
            from sparsekv import _torch_file

            description = _torch_file.convert_to_npy(path, copy, keys_copy, options)
        rest = replace(options, format="npy", key_column=None, source=None)
        if options.format == "parquet" and keys_copy.exists() and options.names is None:
            # The copy's keys are hashed already.
            rest = replace(rest, keys=None, keep_first=options.keep_first or options.text_keys)
        try:
            _, repeats, _ = store._native.load_file(name, as_path(copy), rest.native())
        except Error as error:
            message = str(error).replace(str(keys_copy), str(path)).replace(str(copy), str(path))
            raise type(error)(message) from None
    return repeats, description


def load(store: StoreBase, name: str, path: PathLike, options: FileOptions) -> None:
    file, native = _local_file(path), options.native()
    with naming_keywords():
        parts = [Path(os.fsdecode(part)) for part in _native.list_parts(as_path(file))] or [file]
        format = options.format or _python_format(parts[0])
        if format in ("parquet", "torch"):
            repeats, how = _load_copy(store, name, file, parts, replace(options, format=format))
        else:
            _, repeats, described = store._native.load_file(name, as_path(path), native)
            how = described.decode(errors="backslashreplace")
    logger.info("read %s as %s", file, how)
    if repeats:
        logger.warning(
            "%s: left out %d repeated keys, and kept each one's first row", file, repeats
        )
