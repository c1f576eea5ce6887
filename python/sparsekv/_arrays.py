"""Turns what users pass into what the native module takes, copying only where it must."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparsekv import _native
from sparsekv._errors import ArgumentError, ArgumentTypeError

Keys: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_T = TypeVar("_T")


def as_array(values: Any, what: str) -> NDArray[Any]:
    if hasattr(values, "detach"):
        # A PyTorch tensor. NumPy has no bfloat16, so narrow floats become float32.
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{what} must form an array: {error}") from None


def _contiguous(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    """Returns a contiguous, aligned array of `dtype`, as the native module needs."""
    array = np.asarray(array, dtype, order="C")
    return array if array.flags.aligned else array.copy()


def _mixed_keys(keys: Any) -> Keys | None:
    """Converts integers that no one NumPy type holds, such as [-1, 2**63]. None if not integers."""
    objects = np.asarray(keys, dtype=object)
    if not all(isinstance(key, int | np.integer) for key in objects.flat):
        return None
    bits = [as_uint64(key, "a key") for key in objects.flat]
    return np.array(bits, np.uint64).view(np.int64).reshape(objects.shape)


def as_keys(keys: Any) -> Keys:
    if type(keys) is np.ndarray and keys.dtype == np.int64 and keys.flags.carray:
        return keys
    array = as_array(keys, "keys")
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    if array.dtype.kind in "iu" or array.size == 0:
        return _contiguous(array, np.int64)
    if array.dtype.kind in "fO" and (mixed := _mixed_keys(keys)) is not None:
        return mixed
    hint = "; hash_keys makes keys of text" if array.dtype.kind in "OSUT" else ""
    raise ArgumentTypeError(f"keys must be integers, not {array.dtype}{hint}")


def as_numbers(values: Any, what: str, dtype: type) -> NDArray[Any]:
    array = as_array(values, what)
    whole = dtype is np.int64
    if array.dtype.kind not in ("iub" if whole and array.size else "fiub"):
        wanted = "integers" if whole else "real numbers"
        raise ArgumentTypeError(f"{what} must be {wanted}, not {array.dtype}")
    return _contiguous(array, dtype)


def as_floats(values: Any, what: str) -> Floats:
    return as_numbers(values, what, np.float32)


def as_tally(values: Any, what: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Returns a new array of `shape`, the keys' shape, with a count, show or click for each key.

    `values` may lack the last axes of `shape`, and is then repeated along them.
    """
    array = as_numbers(values, what, np.float64)
    if array.shape == (*shape, 1)[: array.ndim] and array.ndim <= len(shape) + 1:
        leading = shape[: array.ndim]
    elif array.shape == (*shape[: array.ndim - 1], 1):
        leading = array.shape[:-1]
    else:
        raise ArgumentError(f"{what} has the shape {array.shape}, which does not fit {shape}")
    padded = array.reshape(leading + (1,) * (len(shape) - len(leading)))
    return np.broadcast_to(padded, shape).copy()


def as_integer(value: Any, what: str, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{what} must be an integer, not {value!r}") from None
    if not low <= number <= high:
        raise ArgumentError(f"{what} must be from {low} to {high}, not {number}")
    return number


def as_uint64(value: Any, what: str) -> int:
    """A negative value gives the unsigned number that has the same 64 bits."""
    return as_integer(value, what, -(2**63), 2**64 - 1) % 2**64


def as_number(value: Any, what: str) -> float:
    if not hasattr(value, "__float__"):
        raise ArgumentTypeError(f"{what} must be a number, not {value!r}")
    return float(value)


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{what} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"{what} must be valid Unicode") from None
    return value


def as_name(name: Any) -> str:
    return as_text(name, "a variable's name")


def as_bytes(value: Any, what: str) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"{what} must be bytes, not {type(value).__name__}")
    return bytes(value)


def _encode_path(path: PathLike) -> bytes:
    try:
        return os.fsencode(path)
    except TypeError:
        raise ArgumentTypeError(f"{path!r} is not a path") from None


def as_path(path: PathLike) -> bytes:
    """Encodes a path, and refuses a URL. Call it before making the path absolute."""
    encoded = _encode_path(path)
    _native.check_local_path(encoded)
    return encoded


def as_save_path(path: PathLike, *, absolute: bool = False) -> bytes:
    """As as_path, but a save may also be in S3. pathlib drops the second slash of s3://."""
    if (encoded := _encode_path(path)).startswith(b"s3:/"):
        return encoded
    return os.path.abspath(as_path(path)) if absolute else as_path(path)


def choose(value: Any, what: str, choices: Mapping[str, _T]) -> _T:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value]


def hash_keys(texts: str | bytes | Iterable[Any]) -> Keys:
    """Returns the key of each text: XXH3-64 of its UTF-8 bytes, as int64.

    Takes a str, bytes, or a sequence or array of them, and keeps the shape.
    """
    objects = np.asarray(texts if hasattr(texts, "__len__") else list(texts), dtype=object)
    keys = np.empty(objects.shape, np.int64)
    try:
        _native.hash_keys(objects.ravel().tolist(), keys)
    except (TypeError, UnicodeEncodeError):
        for text in objects.flat:
            if isinstance(text, list | tuple | np.ndarray):
                raise ArgumentError(
                    "the lists of texts differ in length; hash them as one flat list, and give"
                    " EmbeddingBag the offsets"
                ) from None
            if not isinstance(text, bytes):
                as_text(text, "a text to hash")
        raise
    return keys
