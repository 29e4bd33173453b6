"""Linear layers, matrix products and einsums, all spelled as einsums."""

from __future__ import annotations

import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from featviz.network.modes import argument

_OPERANDS = dict.fromkeys(("matmul", "bmm", "mm"), (0, 1))
_OPERANDS |= {"rmatmul": (1, 0), "baddbmm": (1, 2), "addmm": (1, 2)}


@dataclass(frozen=True)
class Product:
    operands: list[Tensor]
    terms: list[str]  # a letter for each axis of each operand
    result: str

    def summed(self, operand: int) -> list[int]:
        """The axes of this operand that are summed over."""
        return [axis for axis, x in enumerate(self.terms[operand]) if x not in self.result]


def name_of(func: Callable[..., Any]) -> str:
    """The plain name of a function, an operator or a property of tensors."""
    owner = getattr(func, "__self__", func) if func.__name__ == "__get__" else func
    return owner.__name__.strip("_")


def as_product(name: str, args: Any, kwargs: Any) -> Product | None:
    if name == "linear":
        operands = [argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "weight")]
        equation = "...j,kj->...k"
    elif name in _OPERANDS and len(args) > max(_OPERANDS[name]):
        operands, equation = [args[x] for x in _OPERANDS[name]], "...ij,...jk->...ik"
    elif name == "einsum" and isinstance(args[0], str) and "->" in args[0]:
        operands = list(args[1] if isinstance(args[1], list | tuple) else args[1:])
        equation = args[0].replace(" ", "")
    else:
        return None
    *terms, result = equation.replace("->", ",").split(",")
    pairs = list(zip(terms, operands, strict=True))
    if not all(isinstance(x, Tensor) and x.ndim >= len(t.replace("...", "")) for t, x in pairs):
        return None
    spare = "".join(x for x in string.ascii_letters if x not in equation)
    dots = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in pairs]
    *terms, result = (
        term.replace("...", spare[:count][::-1])
        for term, count in zip([*terms, result], [*dots, max(dots)], strict=True)
    )
    return Product(operands, terms, result)
