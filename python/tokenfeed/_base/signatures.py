"""Lets a function take its arguments from a dataclass, so that each is declared once."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, get_type_hints

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def sign(function: Any, model: Callable[..., Any]) -> Any:
    """Shows `help` and Python's own errors the model's arguments as the function's."""
    original, types = vars(model)["__init__"], get_type_hints(model)
    original.__qualname__ = function.__qualname__
    own = inspect.signature(function)
    parameters = inspect.signature(original if "self" in own.parameters else model).parameters
    plain = [p.replace(annotation=types.get(name, p.empty)) for name, p in parameters.items()]
    function.__signature__ = own.replace(parameters=plain)
    return function


def with_signature_of(
    model: Callable[_Arguments, Any],
) -> Callable[[Callable[..., _Result]], Callable[_Arguments, _Result]]:
    """`sign` as a decorator for a function, which tells type checkers too."""
    return lambda function: sign(function, model)
