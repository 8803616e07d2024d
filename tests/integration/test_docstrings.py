"""Every exported function and class tells a reader of the API reference how to call it."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from enum import Enum

import pytest
from pydantic import BaseModel

PACKAGES = ("jagline.trainer", "jagline.trainer.models", "jagline.batches", "jagline.configs", "jagline.embeddings")
EXPORTS = [
    f"{package}:{name}" for package in PACKAGES for name in getattr(importlib.import_module(package), "__all__", ())
]


def own_docstring(value):
    """`inspect.getdoc` would fall back on a base class's."""
    return inspect.cleandoc(value.__doc__ or "")


def undescribed_arguments(value):
    """Returns the arguments of a function, or of the way to make an object, that no docstring describes."""
    documented = [value]
    if inspect.isclass(value):
        maker = next(kind for kind in value.__mro__ if {"__init__", "__new__"} & vars(kind).keys())
        # A config's keys are in the config reference.
        if issubclass(value, BaseModel | Enum) or not maker.__module__.startswith("jagline"):
            return []
        if isinstance(vars(value).get("load"), staticmethod):  # Users load such an object, and never construct it.
            return undescribed_arguments(value.load)
        documented += [*value.__mro__, maker.__init__]  # A base class may describe the arguments that it passes on.
    text = "\n".join(map(own_docstring, documented))
    arguments = [name for name in inspect.signature(value).parameters if not name.startswith("_")]
    return [argument for argument in arguments if not is_described(argument, text)]


def is_described(argument, docstring):
    return re.search(rf"^ +(\w+, )*\**{argument}(, \w+)*( \(.*\))?: \S", docstring, re.MULTILINE)


def test_the_docstrings_name_all_arguments_and_have_examples():
    problems = []
    callables = {name: value for name in EXPORTS if callable(value := pkgutil.resolve_name(name))}
    assert {"jagline.trainer:train", "jagline.batches:Feature"} <= callables.keys()
    for name, value in callables.items():
        if missing := undescribed_arguments(value):
            problems.append(f"{name} does not describe {', '.join(missing)}")
        example = own_docstring(value).partition("\nExample:\n")[2]
        blocks = re.findall(r"^ *```python\n(.*?)^ *```", example, re.MULTILINE | re.DOTALL)
        if not blocks:
            problems.append(f"{name} has no example in a python block")
        for block in blocks:
            check_imports(ast.parse(textwrap.dedent(block), name))
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def check_imports(example):
    for node in ast.walk(example):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jagline"):
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}:{alias.name}")
