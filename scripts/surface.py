"""Print rowdelta's public surface as JSON: names, arguments, flags and op signatures.

A release keeps this output beside its golden files, and the tests hold every later commit to it.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
from typing import Any

import torch

import rowdelta

# Special methods that programs rely on, as in `with publisher:` and `replica(batch)`.
_PROTOCOLS = ("__init__", "__call__", "__enter__", "__exit__", "__deepcopy__")


def describe() -> dict[str, Any]:
    names = {name: getattr(rowdelta, name) for name in rowdelta.__all__}
    names["inspect"] = rowdelta.inspect  # it is not in __all__
    names["Report"] = inspect.get_annotations(rowdelta.verify, eval_str=True)["return"]
    return {
        "python": {name: describe_object(value) for name, value in names.items()},
        "commands": describe_commands(importlib.import_module("rowdelta.cli.main")._parser()),
        "ops": _describe_ops(),
    }


def describe_object(value: Any) -> dict[str, Any]:
    if inspect.ismodule(value):
        return {"names": list(value.__all__)}
    if not inspect.isclass(value):
        return {"parameters": _parameters(value)}
    if issubclass(value, enum.Enum):
        return {"values": {member.name: member.value for member in value}}
    if issubclass(value, BaseException):
        return {"bases": [base.__name__ for base in value.__mro__[1:]]}

    described: dict[str, Any] = {"members": _members(value)}
    if issubclass(value, tuple):  # one string, since a new field would break unpacking
        described["unpacks_to"] = ", ".join(value._fields)
    if dataclasses.is_dataclass(value):
        described["fields"] = [field.name for field in dataclasses.fields(value)]
    return described


def _members(cls: type) -> dict[str, Any]:
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] != cls.__module__.partition(".")[0]:
            continue
        for name in vars(base):
            if name.startswith("_") and name not in _PROTOCOLS:
                continue
            member = getattr(cls, name)
            if not inspect.isfunction(member):
                members[name] = {}
            elif ":meta private:" not in (member.__doc__ or ""):
                members[name] = {"parameters": _parameters(member)}
    return members


def _parameters(function: Any) -> dict[str, dict[str, Any]]:
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        described: dict[str, Any] = {"kind": parameter.kind.name.lower()}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            described["position"] = position
        if parameter.default is not parameter.empty:
            described["default"] = repr(parameter.default)
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described["required"] = True
        parameters[parameter.name] = described
    return parameters


def describe_commands(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The parameters of the program, under "", and of each of its commands."""
    commands: dict[str, Any] = {}
    parameters = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                commands[name] = describe_commands(command)[""]
            continue
        described = {"takes": action.nargs, "default": action.default, "bare": action.const}
        if action.required:
            described["required"] = True
        for name in action.option_strings or [f"argument {positionals.index(action)}"]:
            parameters[name] = described
    return {"": {"parameters": parameters}, **commands}


def _describe_ops() -> dict[str, str]:
    names = torch._C._dispatch_get_all_op_names()
    ours = sorted(name.partition("::")[2] for name in names if name.startswith("rowdelta::"))
    return {name: str(getattr(torch.ops.rowdelta, name).default._schema) for name in ours}


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
