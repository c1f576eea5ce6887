"""Parquet files with a key column, and either a list of weights or a column for each."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sparsekv import _native
from sparsekv._arrays import Floats, Keys, as_keys, hash_keys
from sparsekv._errors import ArgumentError, Error, FileError
from sparsekv._file_options import FileOptions, naming_file
from sparsekv._rows import WEIGHTS, Rows

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError as missing:
    raise ImportError('Parquet needs pyarrow: pip install "sparsekv[parquet]"') from missing

_BATCH_ROWS = 1024
_SAMPLE_ROWS = 100
_UNNAMED_INDEX = "__index_level_0__"


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    """Turns pyarrow's errors into sparsekv's."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise FileError(f"{path}: {error}") from None
    except pa.ArrowException as error:
        raise ArgumentError(f"{path}: {error}") from None


def write(rows: Rows, name: str, path: Path, names: list[bytes] | None) -> int:
    """Replaces the file with a sparse variable's keys and weights, and returns how many rows.

    With `names`, the keys are written as those texts.
    """
    spec = rows.fetch(name).spec
    if spec.shape is not None:
        raise ArgumentError(f'variable "{name}" is dense, so it can only be written as .npy')
    texts = dict(zip(hash_keys(names).tolist(), names, strict=True)) if names else {}
    key_type = pa.int64() if names is None else pa.string()
    schema = pa.schema([("key", key_type), ("weights", pa.list_(pa.float32(), spec.dim))])
    draft = path.with_name(f".sparsekv-{secrets.token_hex(8)}.tmp")
    count = 0
    with _naming_errors(path):
        try:
            with pq.ParquetWriter(draft, schema, use_dictionary=False) as writer:
                for keys, columns in rows.scan(name, [WEIGHTS]):
                    column = pa.array(keys if names is None else map(texts.get, keys.tolist()))
                    if column.null_count:
                        raise ArgumentError("some rows have no name; add their texts to names=")
                    weights = pa.FixedSizeListArray.from_arrays(columns[WEIGHTS].ravel(), spec.dim)
                    writer.write_table(pa.table([column.cast(key_type), weights], schema=schema))
                    count += keys.size
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return count


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _is_vector(kind: Any) -> bool:
    is_list = hasattr(kind, "value_type") and not pa.types.is_dictionary(kind)
    return is_list and pa.types.is_floating(kind.value_type)


def _range_index(file: Any) -> tuple[str, range] | None:
    """Returns an index of evenly spaced ids, which pandas writes as metadata, not as a column."""
    try:
        [index] = file.schema_arrow.pandas_metadata["index_columns"]
        name, ids = index["name"], range(index["start"], index["stop"], index["step"])
    except (KeyError, TypeError, ValueError):
        return None
    # Other programs keep the metadata when they change the rows or the columns.
    if len(ids) != file.metadata.num_rows or name in file.schema_arrow.names:
        return None
    return _UNNAMED_INDEX if name is None else str(name), ids


def _batches(path: Path, rows: int, columns: list[str]) -> Iterator[Any]:
    """Yields batches that have the columns, of which one may be a range index."""
    with _naming_errors(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        name, ids = _range_index(file) or (None, range(0))
        for batch in file.iter_batches(rows, columns=[each for each in columns if each != name]):
            if name not in columns:
                yield batch
                continue
            own, ids = ids[: batch.num_rows], ids[batch.num_rows :]
            arrays = [*batch.columns, pa.array(own, pa.int64())]
            yield pa.record_batch(arrays, names=[*batch.schema.names, name])


def _samples(path: Path, schema: Any) -> list[tuple[str, list[str]]]:
    """Returns each column's first values as a text file would have them, for the shared rule."""
    first = next(_batches(path, _SAMPLE_ROWS, schema.names), None)

    def sample(field: Any) -> list[str]:
        if _is_vector(field.type):
            return ["[0.5]"]
        if pa.types.is_temporal(field.type):
            return ["time"]
        values = [] if first is None else first[field.name].drop_null().to_pylist()
        return [str(value) for value in values] or ([] if _is_number(field.type) else ["text"])

    return [(field.name, sample(field)) for field in schema]


def _keys_of(path: Path, column: Any, first: int, options: FileOptions) -> Keys:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_integer(column.type) and not options.text_keys:
        return as_keys(column.to_numpy())
    if pa.types.is_floating(column.type):
        values = column.to_numpy()
        if np.abs(values).max() >= 2.0 ** (np.finfo(values.dtype).nmant + 1):
            raise ArgumentError(f"{path}: its ids are {column.type}, which has rounded them")
    texts = [v if isinstance(v, bytes) else str(v).encode() for v in column.to_pylist()]
    with naming_file(path, ", "):
        return _native.parse_keys(texts, first, options.native())


def _weights_of(path: Path, columns: list[Any], first: int, dim: int | None) -> Floats:
    if not _is_vector(columns[0].type):
        return np.stack([each.to_numpy() for each in columns], 1, dtype=np.float32)
    lengths = pc.list_value_length(columns[0]).to_numpy()
    dim = lengths[0] if dim is None else dim
    if (odd := np.flatnonzero(lengths != dim)).size:
        raise ArgumentError(
            f"{path}, index {first + odd[0]}: it has {lengths[odd[0]]} values, and needs {dim}"
        )
    flat = columns[0].flatten().to_numpy(zero_copy_only=False)
    return np.asarray(flat, np.float32).reshape(len(lengths), dim)


def _inspect(parts: list[Path]) -> tuple[Any, list[int]]:
    """Returns the parts' one schema, with any range index of ids, and how many rows each has."""
    schemas, counts, indexes = [], [], []
    for part in parts:
        with _naming_errors(part), pq.ParquetFile(part) as file:
            schemas.append(file.schema_arrow)
            counts.append(file.metadata.num_rows)
            indexes.append(_range_index(file))
        if (schemas[-1].names, schemas[-1].types) != (schemas[0].names, schemas[0].types):
            raise ArgumentError(f"{part} has other columns than {parts[0]}")
    if len(set(schemas[0].names)) != len(schemas[0].names):
        raise ArgumentError(f"{parts[0]}: two columns have the same name")
    ranges = [index for index in indexes if index is not None]
    plain = all((name, ids) == (_UNNAMED_INDEX, range(len(ids))) for name, ids in ranges)
    if plain or [name for name, _ in ranges] != [ranges[0][0]] * len(parts):
        return schemas[0], counts
    return schemas[0].append(pa.field(ranges[0][0], pa.int64())), counts


def _write_header(file: Any, descr: str, *shape: int) -> None:
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def convert_to_npy(parts: list[Path], copy: Path, keys_copy: Path, options: FileOptions) -> str:
    """Writes the parts' weights, and any keys, as .npy files. Returns how it read the parts."""
    schema, counts = _inspect(parts)
    largest = parts[counts.index(max(counts))]
    samples = _samples(largest, schema)
    with naming_file(largest):
        key, indexes, description = _native.choose_columns(samples, options.native())
    fields = [schema[i] for i in indexes]
    if not fields or not all(_is_number(f.type) or _is_vector(f.type) for f in fields):
        raise ArgumentError(
            f"{largest} needs one list of floats, or only numbers beside its keys; it has "
            + ", ".join(f"{field.name} ({field.type})" for field in list(schema)[:20])
        )
    names = [field.name for field in fields]
    wanted = names if key is None else [schema.names[key], *names]
    dim = None
    with _naming_errors(copy), copy.open("wb") as weights, keys_copy.open("wb") as keys:
        _write_header(keys, "<i8", sum(counts))
        for part in parts:
            done = 0
            for batch in _batches(part, _BATCH_ROWS, wanted):
                for name in wanted:
                    if batch[name].null_count:
                        index = done + pc.index(batch[name].is_null(), True).as_py()
                        raise ArgumentError(f"{part}, index {index}: {name} is null")
                rows = _weights_of(part, [batch[name] for name in names], done, dim)
                if dim is None:
                    _write_header(weights, "<f4", sum(counts), dim := rows.shape[1])
                if key is not None:
                    keys.write(_keys_of(part, batch[wanted[0]], done, options).tobytes())
                weights.write(rows.tobytes())
                done += len(rows)
        if dim is None:
            kind = fields[0].type
            dim = getattr(kind, "list_size", 0) if _is_vector(kind) else len(names)
            _write_header(weights, "<f4", 0, dim)
    if key is None:
        keys_copy.unlink()
    return f"Parquet, {description.decode(errors='backslashreplace')}, dim {dim}"
