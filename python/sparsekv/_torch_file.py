"""Reads a table from a file that torch.save wrote: a tensor, a state dict, or a checkpoint."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparsekv import _native
from sparsekv._errors import ArgumentError, FileError
from sparsekv._file_options import FileOptions, naming_file

try:
    import torch
except ImportError as missing:
    raise ImportError(
        'torch.save\'s files need PyTorch: pip install "sparsekv[torch]"'
    ) from missing

_MAX_DEPTH = 16


def _arrays(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the tensors in nested dicts, and the lists that could be keys, under dotted names."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        yield ".".join(path) or "weights", value.detach()
    elif isinstance(value, list | tuple) and set(map(type, value)) in ({int}, {str}):
        yield ".".join(path), value
    elif isinstance(value, Mapping) and len(path) < _MAX_DEPTH:
        for key, item in value.items():
            yield from _arrays(item, (*path, str(key)))


def convert_to_npy(path: Path, copy: Path, keys_copy: Path, options: FileOptions) -> str:
    """Writes the weights, and any keys, as .npy files. Returns how it read the file."""
    try:
        # weights_only keeps the file from running code.
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise FileError(f"{path}: {error}") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ArgumentError(
            f"{path} has objects whose loading could run code, is damaged, or predates PyTorch"
            " 1.6; save only its tensors, such as the model's state_dict()"
        ) from error
    arrays = list(_arrays(loaded))
    listed = [
        (name, list(each.shape), each.is_floating_point())
        if isinstance(each, torch.Tensor)
        else (name, [len(each)], False)
        for name, each in arrays
    ]
    with naming_file(path):
        key, [index], description = _native.choose_arrays(listed, options.native())
    for file, chosen in ((copy, index), (keys_copy, key)):
        if chosen is not None:
            array = arrays[chosen][1]
            if isinstance(array, torch.Tensor):
                array = (array.float() if array.is_floating_point() else array.long()).numpy()
            np.save(file, array)
    return f"a file of torch.save's, {description.decode(errors='backslashreplace')}"
