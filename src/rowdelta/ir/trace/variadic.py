"""Gives a ``forward`` that takes ``*args`` or ``**kwargs`` one parameter for each argument.

torch cannot match dynamic shapes to the items of ``**kwargs``, nor trace a keyword that is no
identifier. So it is shown a signature without either, in which such a keyword has an alias.
"""

import contextlib
import inspect
import keyword
import re
from collections.abc import Callable, Container
from inspect import Parameter
from typing import Any

from torch.export import ExportedProgram

from rowdelta._compat import torch_export
from rowdelta.errors import ExportError
from rowdelta.ir.trace.example import CallArgs

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class ForwardSignature:
    """The signature of a model's ``forward``, bound to the arguments of an example.

    Attributes:
        positional: The names that a request's positional arguments stand for, in order.
        flat: The signature to trace with, or None if no argument goes to ``**kwargs``.

    Raises:
        ExportError: The function does not take these arguments.
    """

    def __init__(self, function: Callable[..., Any], call: CallArgs) -> None:
        args, kwargs = call
        bound = _bind(function, call)
        signature, given = bound.signature, bound.arguments
        self._given = given
        self._kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
        self.positional = [name for name, kind in self._kinds.items() if kind in _POSITIONAL]
        for name in self._given_of_kind(Parameter.VAR_POSITIONAL):  # as torch names its items
            self.positional += [f"{name}_{index}" for index in range(len(given[name]))]

        by_position = self.positional[: len(args)]
        if repeated := [name for name in by_position if name in kwargs]:
            raise ExportError(f"two of the example's arguments are called {repeated[0]!r}")
        self._aliases: dict[str, str] = {}
        for key in kwargs:
            if not key.isidentifier() or keyword.iskeyword(key):
                self._aliases[key] = _alias(key, {*by_position, *kwargs, *self._aliases.values()})

        self.flat: inspect.Signature | None = None
        if self._given_of_kind(Parameter.VAR_KEYWORD):
            names = [*by_position, *self.with_aliases(kwargs)]
            self.flat = inspect.Signature([Parameter(name, _POSITIONAL[1]) for name in names])

    def with_aliases(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {self._aliases.get(key, key): value for key, value in kwargs.items()}

    def without_aliases(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        keys = {alias: key for key, alias in self._aliases.items()}
        return {keys.get(name, name): value for name, value in kwargs.items()}

    def flat_shapes(self, shapes: Any) -> Any:
        """Spread the entries of ``dynamic_shapes`` for ``*args`` and ``**kwargs`` over ``flat``.

        Shapes that have an entry for each argument already are left so.
        """
        if self.flat is None:
            return shapes
        if isinstance(shapes, tuple | list) and self._has_entry_for_each_parameter(shapes):
            shapes = dict(zip(self._given, shapes, strict=True))
        if not isinstance(shapes, dict):
            return shapes
        flat = dict(shapes)
        for name in self._given_of_kind(Parameter.VAR_POSITIONAL):
            if name in flat:
                items = flat.pop(name) or [None] * len(self._given[name])
                flat |= {f"{name}_{index}": item for index, item in enumerate(items)}
        for name in self._given_of_kind(Parameter.VAR_KEYWORD):
            if name in flat and self._is_entry_for_all(name, flat[name]):
                flat |= flat.pop(name) or dict.fromkeys(self._given[name])
        return self.with_aliases(flat)

    def restore_keywords(self, program: ExportedProgram) -> None:
        """Make a program that was traced with the aliases take the example's own keywords."""
        if self._aliases:
            torch_export.rename_keywords(program, self.without_aliases)

    def _given_of_kind(self, kind: object) -> list[str]:
        return [name for name in self._given if self._kinds[name] is kind]

    def _has_entry_for_each_parameter(self, shapes: tuple[Any, ...] | list[Any]) -> bool:
        last = list(self._given)[-1]
        return len(shapes) == len(self._given) and self._is_entry_for_all(last, shapes[-1])

    def _is_entry_for_all(self, name: str, entry: object) -> bool:
        """Return whether ``entry`` is for all of ``**name``, and not for one keyword in it."""
        keys = self._given[name].keys()
        return entry is None or (isinstance(entry, dict) and entry.keys() == keys)


def _bind(function: Callable[..., Any], call: CallArgs) -> inspect.BoundArguments:
    """Bind to the function's parameters, or else to its decorator's, which may take more."""
    signature = inspect.signature(function)
    try:
        return signature.bind(*call[0], **call[1])
    except TypeError as error:
        with contextlib.suppress(TypeError):
            return inspect.signature(function, follow_wrapped=False).bind(*call[0], **call[1])
        name = getattr(function, "__name__", "forward")
        takes = ", ".join(str(p.replace(annotation=p.empty)) for p in signature.parameters.values())
        raise ExportError(f"the example does not fit {name}({takes}): {error}") from error


def _alias(key: str, taken: Container[str]) -> str:
    alias = "key_" + re.sub(r"\W", "_", key, flags=re.ASCII)
    while alias in taken:
        alias += "_"
    return alias
