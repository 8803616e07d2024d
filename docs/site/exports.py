"""A Griffe extension that lets mkdocstrings find lazily exported names without importing jagline."""

import ast
from pathlib import Path
from typing import Any

import griffe


def lazy_exports_of(init_file: Path) -> dict[str, str]:
    """Returns each name that a package's `__init__.py` passes to `lazy_exports`, with the submodule that has it."""
    for node in ast.walk(ast.parse(init_file.read_text())):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "lazy_exports":
            names_by_module = ast.literal_eval(node.args[1])
            return {name: module for module, names in names_by_module.items() for name in names}
    return {}


class LazyExports(griffe.Extension):
    """Adds an alias for each lazy export, as if the package had imported it."""

    def on_module_members(self, *, mod: griffe.Module, **kwargs: Any) -> None:
        if not mod.is_init_module:
            return
        exports = lazy_exports_of(mod.filepath)
        for name, module in exports.items():
            mod.set_member(name, griffe.Alias(name, f"{mod.path}.{module}.{name}"))
        if exports:
            mod.exports = list(exports)
