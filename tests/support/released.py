"""What a release promises: its names, and the curves that its runs followed.

`PYTHONPATH=tests python -m support.released` records those of the two that are not stored yet.
"""

import dataclasses
import importlib
import inspect
import json
import tempfile
from pathlib import Path

import typer
import yaml

from jagline.trainer import train

from support import FIXTURES, click_rows

PACKAGES = ["batches", "configs", "trainer", "trainer.models", "trainer.serving"]
PERSIA = ["ctx", "data", "distributed", "env", "helper", "logger", "prelude", "service", "utils"]
PERSIA += ["embedding", "embedding.data", "embedding.optim"]
INTERFACE, CURVES = FIXTURES / "released_interface.json", FIXTURES / "golden_curves.json"
_GOLDEN = {
    "gated": {},
    "dcnv2": {"model": {"name": "dcnv2", "batch_norm": True}, "embedding": {"optimizer": {"name": "adam"}}},
    "din": {"model": {"name": "din"}, "embedding": {"encoding": "dynamic"}},
    "hyformer": {"model": {"name": "hyformer", "width": 16}, "embedding": {"sharding": "data_parallel"}},
    "esmm": {"model": {"name": "esmm"}, "data": {"label": ["clicked", "bought"]}, "train": {"loss": "focal"}},
}


def interface():
    return {"exports": _exports(), "commands": _commands(), "keys": _config_keys(), "routes": _routes()}


def _parameters(value):
    try:
        return [name for name in inspect.signature(value).parameters if name not in ("self", "args", "kwargs")]
    except (TypeError, ValueError):
        return []


def _members(name, value):
    found = {name: _parameters(value)}
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("jagline")]
        public = {key for base in ours for key in vars(base) if not key.startswith(("_", "model_"))}
        found |= {f"{name}.{key}": _parameters(getattr(value, key)) for key in sorted(public)}
        if dataclasses.is_dataclass(value):
            found |= {f"{name}.{field.name}": [] for field in dataclasses.fields(value)}
    return found


def _exports():
    found = {}
    for path in [*(f"jagline.{name}" for name in PACKAGES), *(f"jagline.trainer.persia.{name}" for name in PERSIA)]:
        module = importlib.import_module(path)
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == path]
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            found |= _members(f"{path}.{name}", getattr(module, name))
    return found


def _commands():
    from jagline.trainer.cli.app import app

    return {
        name: sorted(flag for option in command.params for flag in option.opts if flag.startswith("-"))
        for name, command in typer.main.get_command(app).commands.items()
    }


def _config_keys():
    from jagline.configs.reference import reference

    return sorted(line.split("`")[1] for line in reference().splitlines() if line.startswith("| `"))


def _routes():
    from jagline.trainer.serving.app import Service, build_app
    from jagline.trainer.serving.predictor import follow
    from jagline.trainer.serving.requests import Limits

    app = build_app(Service(follow(FIXTURES / "bundle_format_1"), Limits()))
    return sorted(f"{method} {route.path}" for route in app.routes for method in route.methods)


def curve(config, out):
    """The resolved config, each step's loss, and the validation's log loss."""
    metrics = train(config, data=click_rows(600), out=out)
    newest = max((Path(out) / "checkpoints").iterdir())
    history = json.loads((newest / "progress.json").read_text())["history"]
    return {
        "config": yaml.safe_load((Path(out) / "config.yaml").read_text()),
        "losses": [point["loss"] for point in history if "loss" in point],
        "valid_logloss": metrics["valid"]["logloss"],
    }


def _curves():
    curves = {}
    for name, sections in _GOLDEN.items():
        config = {**sections, "data": {"label": "clicked", "ignore": ["bought"]} | sections.get("data", {})}
        config["train"] = {"epochs": 2, "batch_size": 45, "tensorboard": False} | sections.get("train", {})
        with tempfile.TemporaryDirectory() as folder:
            curves[name] = curve(config, Path(folder) / "run")
    return curves


if __name__ == "__main__":
    for path, record in ((INTERFACE, interface), (CURVES, _curves)):
        if not path.exists():
            path.write_text(json.dumps(record(), indent=1) + "\n")
