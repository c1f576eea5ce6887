"""The base class of optimizers, initializers and the like, and their JSON form.

The C++ library checks that their values are in range.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, dataclass_transform

import numpy as np

from sparsekv._arrays import as_integer, as_number
from sparsekv._errors import ArgumentError, ArgumentTypeError


@dataclass_transform(frozen_default=True)
class Settings:
    """Each subclass becomes a frozen dataclass. Its `kind` is its "type" in JSON."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _type: ClassVar[str]
    _classes: ClassVar[dict[str, type["Settings"]]] = {}

    def __init_subclass__(cls, kind: str = "") -> None:
        dataclass(frozen=True, repr=False)(cls)
        if kind:
            cls._type = kind
            cls._classes[kind] = cls

    def __post_init__(self) -> None:
        for name in ("betas", "weight_bounds"):
            if (pair := getattr(self, name, None)) is not None:
                object.__setattr__(self, name, _as_pair(pair, name))

    def __repr__(self) -> str:
        """Shows the first setting, and any other that differs from its default."""
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for index, field in enumerate(fields(self))
            if index == 0 or getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def _as_pair(pair: Any, name: str) -> tuple[Any, Any]:
    try:
        first, second = pair
    except (TypeError, ValueError):
        raise ArgumentError(f"{name} must be two numbers, not {pair!r}") from None
    return first, second


def _as_finite(value: Any, what: str) -> float:
    if not math.isfinite(number := as_number(value, what)):
        raise ArgumentError(f"{what} must be finite, not {value}")
    return number


def encode_settings(settings: Any, base: type[Settings]) -> dict[str, Any]:
    if not isinstance(settings, base) or not hasattr(settings, "_type"):
        kinds = [cls.__name__ for cls in base._classes.values() if issubclass(cls, base)]
        raise ArgumentTypeError(
            f"the {base.__name__.lower()} must be an instance of sparsekv's {', '.join(kinds)},"
            f" not {settings!r}"
        )
    encoded: dict[str, Any] = {"type": settings._type}
    for field in fields(settings):
        name, value = field.name, getattr(settings, field.name)
        what = f"{settings._type}: {name}"
        if value is None and field.default is None:
            continue
        if name == "betas":
            encoded["beta1"], encoded["beta2"] = (
                _as_finite(x, what) for x in _as_pair(value, name)
            )
        elif name == "weight_bounds":
            encoded[name] = [_as_finite(each, what) for each in value]
        elif "base" in field.metadata:
            encoded[name] = encode_settings(value, field.metadata["base"])
        elif field.type is bool:
            if not isinstance(value, bool | np.bool_):
                raise ArgumentTypeError(f"{what} must be True or False, not {value!r}")
            encoded[name] = bool(value)
        elif field.type is int:
            encoded[name] = as_integer(value, what, 1, 2**63 - 1)
        else:
            encoded[name] = _as_finite(value, what)
    return encoded


def decode_settings(encoded: dict[str, Any]) -> Any:
    given = {k: decode_settings(v) if isinstance(v, dict) else v for k, v in encoded.items()}
    if "beta1" in given:
        given["betas"] = given.pop("beta1"), given.pop("beta2")
    return Settings._classes[given.pop("type")](**given)
