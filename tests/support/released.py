"""What a release promises: its names, and the curves that its runs followed.

On a release's own code, `PYTHONPATH=tests python -m support.released COMMIT` records its names. The curves are
recorded too, if they are not stored yet.
"""

import dataclasses
import importlib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import typer
import yaml

from jagline.trainer import train

from support import FIXTURES, TESTS, click_rows, retrieval

PACKAGES = ["batches", "configs", "trainer", "trainer.models", "trainer.serving"]
PERSIA = ["ctx", "data", "distributed", "env", "helper", "logger", "prelude", "service", "utils"]
PERSIA += ["embedding", "embedding.data", "embedding.optim"]
INTERFACE = FIXTURES / "released_interface_ec43089.json"
FIRST_INTERFACE = FIXTURES / "released_interface.json"  # of af74d32, with names that no user doc shows
CURVES = FIXTURES / "golden_curves.json"
RETRIEVAL_CURVES = FIXTURES / "golden_retrieval_curves.json"
# The docs make these by `load` alone, and use the names of their other members for other things.
_MODEL_MEMBERS = {"Predictor": {"load", "predict", "score_names", "onnx_inputs"}, "Recommender": {"load", "recommend"}}
_GOLDEN = {
    "gated": {},
    "dcnv2": {"model": {"name": "dcnv2", "batch_norm": True}, "embedding": {"optimizer": {"name": "adam"}}},
    "din": {"model": {"name": "din"}, "embedding": {"encoding": "dynamic"}},
    "hyformer": {"model": {"name": "hyformer", "width": 16}, "embedding": {"sharding": "data_parallel"}},
    "esmm": {"model": {"name": "esmm"}, "data": {"label": ["clicked", "bought"]}, "train": {"loss": "focal"}},
}


def interface():
    return {"exports": _exports(), "commands": _commands(), "keys": _config_keys(), "routes": _routes()}


def _shown_interface():
    """The interface less the class members that the user docs never name. PERSIA's API is promised whole."""
    pages = [TESTS.parent / "README.md", *(TESTS.parent / "docs").glob("*.md")]
    code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL))
    words = set(re.findall(r"\w+", code))
    found = interface()

    def is_shown(name):
        owner, _, member = name.rpartition(".")
        shown = _MODEL_MEMBERS.get(owner.rpartition(".")[2], words)
        return ".persia." in name or owner not in found["exports"] or member in shown

    def shown_arguments(name, arguments):
        return [] if name.rpartition(".")[2] in _MODEL_MEMBERS else [one for one in arguments if one != "counts"]

    exports = found["exports"].items()
    return found | {"exports": {name: shown_arguments(name, given) for name, given in exports if is_shown(name)}}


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
    from jagline.trainer.serving.http.app import Service, build_app
    from jagline.trainer.serving.http.limits import Limits
    from jagline.trainer.workloads.stored import follow

    bundles = [FIXTURES / "bundle_format_1", FIXTURES / "retrieval_format_1" / "bundle"]
    apps = [build_app(Service(follow(bundle), Limits())) for bundle in bundles]
    return sorted({f"{method} {route.path}" for app in apps for route in app.routes for method in route.methods})


def curve(config, out):
    """The resolved config, each step's loss, and the validation's log loss."""
    metrics = train(config, data=click_rows(600), out=out)
    return _stored_curve(Path(out)) | {"valid_logloss": metrics["valid"]["logloss"]}


def retrieval_curve(config, out):
    """The resolved config, each step's loss, and the validation's metrics."""
    metrics = train(config, events=retrieval.event_log(), out=out)
    return _stored_curve(Path(out)) | {"valid": metrics["valid"]}


def _stored_curve(run):
    newest = max((run / "checkpoints").iterdir())
    history = json.loads((newest / "progress.json").read_text())["history"]
    return {
        "config": yaml.safe_load((run / "config.yaml").read_text()),
        "losses": [point["loss"] for point in history if "loss" in point],
    }


def _curves():
    curves = {}
    for name, sections in _GOLDEN.items():
        config = {**sections, "data": {"label": "clicked", "ignore": ["bought"]} | sections.get("data", {})}
        config["train"] = {"epochs": 2, "batch_size": 45, "tensorboard": False} | sections.get("train", {})
        with tempfile.TemporaryDirectory() as folder:
            curves[name] = curve(config, Path(folder) / "run")
    return curves


def _retrieval_curves():
    curves = {}
    for head in ("sasrec", "hstu", "two_tower"):
        with tempfile.TemporaryDirectory() as folder:
            curves[head] = retrieval_curve(retrieval.config(model={"name": head}), Path(folder) / "run")
    return curves


if __name__ == "__main__":
    names = FIXTURES / f"released_interface_{sys.argv[1]}.json"
    for path, record in ((names, _shown_interface), (CURVES, _curves), (RETRIEVAL_CURVES, _retrieval_curves)):
        if not path.exists():
            path.write_text(json.dumps(record(), indent=1) + "\n")
