"""Parquet files with a key column, and either a list of weights or a column for each."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sparsekv._arrays import Floats, Keys, as_keys, hash_keys
from sparsekv._errors import ArgumentError, Error, FileError
from sparsekv._rows import WEIGHTS, Rows

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError as missing:
    raise ImportError('Parquet needs pyarrow: pip install "sparsekv[parquet]"') from missing

_BATCH_ROWS = 1024
_KEY_NAMES = ("key", "keys", "id", "token", "word")


@contextmanager
def naming_errors(path: Path, copy: Path | None = None) -> Iterator[None]:
    """Turns errors into sparsekv's, and makes them name `path` instead of its temporary `copy`."""
    try:
        yield
    except Error as error:
        if copy is None:
            raise
        raise type(error)(str(error).replace(str(copy), str(path))) from None
    except OSError as error:
        raise FileError(f"{path}: {error}") from None
    except pa.ArrowException as error:
        raise ArgumentError(f"{path}: {error}") from None


def write(rows: Rows, name: str, path: Path) -> int:
    """Replaces the file with a sparse variable's keys and weights, and returns how many rows."""
    spec = rows.fetch(name).spec
    if spec.shape is not None:
        raise ArgumentError(f'variable "{name}" is dense, so it can only be written as .npy')
    schema = pa.schema([("key", pa.int64()), ("weights", pa.list_(pa.float32(), spec.dim))])
    draft = path.with_name(f".sparsekv-{secrets.token_hex(8)}.tmp")
    count = 0
    with naming_errors(path):
        try:
            with pq.ParquetWriter(draft, schema, use_dictionary=False) as writer:
                for keys, columns in rows.scan(name, [WEIGHTS]):
                    weights = pa.FixedSizeListArray.from_arrays(columns[WEIGHTS].ravel(), spec.dim)
                    writer.write_table(pa.table([keys, weights], schema=schema))
                    count += keys.size
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return count


def _choose_columns(path: Path, schema: Any) -> tuple[str, list[str]]:
    """Returns the name of the key column, and the names of the columns of weights."""
    keys = [field.name for field in schema if field.name.lower() in _KEY_NAMES]
    others = [f for f in schema if f.name not in keys and not f.name.startswith("__index_level_")]
    lists = [field for field in others if hasattr(field.type, "value_type")]
    lists = [field for field in lists if pa.types.is_floating(field.type.value_type)]
    lists = [field for field in lists if field.name.lower() == "weights"] or lists
    if len(keys) == 1 and len(lists) == 1:
        return keys[0], [lists[0].name]
    if len(keys) == 1 and others and all(pa.types.is_floating(field.type) for field in others):
        return keys[0], [field.name for field in others]
    raise ArgumentError(
        f"{path} needs one column named {' or '.join(_KEY_NAMES)}, and one list of floats or only"
        f" columns of floats; it has {schema.names[:20]}"
    )


def _keys_of(path: Path, column: Any, text_keys: bool) -> Keys:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if text_keys:
        return hash_keys(
            column.cast(pa.string()).to_pylist() if _is_id(column) else column.to_pylist()
        )
    if not _is_id(column):
        raise ArgumentError(f'{path}: its keys are {column.type}; to hash text, use keys="text"')
    return as_keys(column.to_numpy())


def _is_id(column: Any) -> bool:
    return bool(pa.types.is_integer(column.type))


def _weights_of(path: Path, columns: list[Any], first: int, dim: int | None) -> Floats:
    if pa.types.is_floating(columns[0].type):
        return np.stack([each.to_numpy() for each in columns], 1, dtype=np.float32)
    lengths = pc.list_value_length(columns[0]).to_numpy()
    dim = lengths[0] if dim is None else dim
    if (odd := np.flatnonzero(lengths != dim)).size:
        raise ArgumentError(
            f"{path}, index {first + odd[0]}: it has {lengths[odd[0]]} values, and needs {dim}"
        )
    flat = columns[0].flatten().to_numpy(zero_copy_only=False)
    return np.asarray(flat, np.float32).reshape(len(lengths), dim)


def convert_to_npy(path: Path, copy: Path, text_keys: bool) -> None:
    """Writes the weights to the .npy file `copy`, and the keys to a .keys.npy file beside it."""
    with (
        naming_errors(path),
        pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as source,
        copy.open("wb") as weights_file,
        copy.with_suffix(".keys.npy").open("wb") as keys_file,
    ):
        key, names = _choose_columns(path, source.schema_arrow)
        count, done, dim = source.metadata.num_rows, 0, None

        def write_header(file: Any, descr: str, *shape: int) -> None:
            header = {"descr": descr, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)

        write_header(keys_file, "<i8", count)
        for batch in source.iter_batches(_BATCH_ROWS, columns=[key, *names]):
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                if column.null_count:
                    index = done + pc.index(column.is_null(), True).as_py()
                    raise ArgumentError(f"{path}, index {index}: {name} is null")
            rows = _weights_of(path, [batch[name] for name in names], done, dim)
            if dim is None:
                write_header(weights_file, "<f4", count, dim := rows.shape[1])
            keys_file.write(_keys_of(path, batch[key], text_keys).tobytes())
            weights_file.write(rows.tobytes())
            done += len(rows)
        if dim is None:
            kind = source.schema_arrow.field(names[0]).type
            width = len(names) if pa.types.is_floating(kind) else getattr(kind, "list_size", 0)
            write_header(weights_file, "<f4", 0, width)
