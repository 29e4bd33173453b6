"""Checked values, on pydantic, and the one translation of its errors into featviz's own."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails, PydanticKnownError

from featviz.errors import FeatvizError, closest

S = TypeVar("S", bound="Schema")
_EXPECTED = {
    "int_type": "a whole number",
    "bool_type": "true or false",
    "string_type": "a string",
    "string_too_short": "a name",
    "float_type": "a finite number",
    "float_parsing": "a finite number",
    "finite_number": "a finite number",
    "dict_type": "a mapping from names to values",
    "model_type": "a mapping from names to values",
    "greater_than_equal": "{ge:g} or more",
    "less_than_equal": "at most the limit of {le:,}",
    "too_short": "a list of {min_length} numbers",
    "too_long": "a list of {max_length} numbers",
}
_QUOTE_IT = 'In YAML, put it in quotes, since 0.10 is read as a number: "0.10"'


def _python_int(value: object) -> object:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return int(value) if is_whole else value  # type: ignore[call-overload]


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticKnownError("float_type")
    return value


Whole = Annotated[pydantic.StrictInt, BeforeValidator(_python_int)]
Real = Annotated[pydantic.FiniteFloat, BeforeValidator(_not_a_flag)]
Flag = pydantic.StrictBool
Text = Annotated[pydantic.StrictStr, Field(min_length=1)]
ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
OR_AUTO = pydantic.WrapValidator(lambda value, check: value if value == "auto" else check(value))


class Schema(BaseModel):
    """Settings that can't be changed, and in which an unknown key is a mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls: type[S], values: Mapping[str, object], prefix: str = "") -> S:
        """The checked settings. In messages, `prefix` goes before each key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _translated(error.errors()[0], prefix, cls.all_keys()) from None

    @classmethod
    def all_keys(cls) -> list[str]:
        """Every key, and those of nested settings with a dot."""
        inner = {
            name: field.annotation.all_keys()
            for name, field in cls.model_fields.items()
            if isinstance(field.default, Schema) and field.annotation
        }
        return [*cls.model_fields, *(f"{name}.{key}" for name in inner for key in inner[name])]


def checked(name: str, value: object, kind: Any, **bounds: float | None) -> Any:
    """One argument, as a `kind` within `bounds` such as `ge=1`."""
    try:
        return _adapter(kind, **bounds).validate_python(value)
    except ValidationError as error:
        raise _translated(error.errors()[0], name, []) from None


@functools.lru_cache(64)
def _adapter(kind: Any, **bounds: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(Annotated[kind, Field(**bounds)])


def one_of(choices: Any) -> BeforeValidator:
    """For a `Literal`: a wrong word is answered with the closest right ones."""

    def check(value: object, info: pydantic.ValidationInfo) -> object:
        return choice(info.field_name or "value", value, get_args(choices))

    return BeforeValidator(check)


def choice(name: str, value: object, choices: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise FeatvizError(
            f"unknown {name} {value!r}.",
            closest(str(value), choices),
            f"Choose from: {', '.join(choices)}",
        )
    return value


def unknown_key(key: str, known: list[str], prefix: str = "") -> FeatvizError:
    listing = (
        f"The keys are: {', '.join(known)}" if prefix else "List the keys: python -m featviz -h"
    )
    return FeatvizError(f"unknown key '{prefix}{key}'.", closest(key, known), listing)


def _translated(error: ErrorDetails, prefix: str, known: list[str]) -> FeatvizError:
    key, kind = ".".join(part for part in error["loc"] if isinstance(part, str)), error["type"]
    if kind == "extra_forbidden":
        return unknown_key(key, known, prefix)
    if kind not in _EXPECTED:
        return FeatvizError(f"{prefix}{key}: {error['msg'].removeprefix('Value error, ')}.")
    expected = _EXPECTED[kind].format_map(error.get("ctx", {}))
    return FeatvizError(
        f"{prefix}{key} must be {expected}, not {error['input']!r}.",
        _QUOTE_IT if kind == "string_type" else "",
    )


def unusual(**pairs: tuple[object, object]) -> dict[str, object]:
    """Of settings given as `(value, usual value)`, those that differ."""
    return {name: value for name, (value, usual) in pairs.items() if value != usual}
