import configparser
import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import astuple
from email import message_from_bytes
from importlib.resources import files
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement

from jagline.trainer.runtime.environment import DEFAULT_SET, MATCHED_SETS, release
from jagline.trainer.runtime.repair import write_redirect_wheel

ROOT = Path(__file__).parents[2]
FOLDERS = ("batches", "configs", "embeddings", "trainer")
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
BASE = SETUP["options"]["install_requires"].split()


def metadata(wheel):
    (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
    return message_from_bytes(wheel.read(name))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of the source, and the wheel built from it."""
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.cfg", "pyproject.toml", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    code = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True, capture_output=True, timeout=120)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        yield source, wheel


def test_the_wheel_holds_every_source_and_data_file_under_one_name(built):
    source, wheel = built
    paths = [path for folder in FOLDERS for path in (source / folder).rglob("*") if path.is_file()]
    expected = {f"jagline/{path.relative_to(source).as_posix()}" for path in paths}
    assert "jagline/trainer/demo_data/CREDIT.md" in expected
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_pins_the_releases_that_the_check_accepts(built):
    requirements = [Requirement(line) for line in metadata(built[1]).get_all("Requires-Dist")]
    for place, name in enumerate(("torch", "torchrec", "fbgemm-gpu")):
        versions = [astuple(matched)[place] for matched in MATCHED_SETS]
        (base,) = (one.specifier for one in requirements if one.name == name and not one.marker)
        major, minor = map(int, release(versions[-1]).split("."))
        # The newest releases that pip may take are a matched set too.
        assert base == f">={release(versions[0])},<{major}.{minor + 1}"
        assert {str(one.marker): str(one.specifier) for one in requirements if one.name == name and one.marker} == {
            f'extra == "torch{release(matched.torch).replace(".", "")}"': f"=={release(version)}.*"
            for matched, version in zip(MATCHED_SETS, versions, strict=True)
        }
    assert not any(requirement.url for requirement in requirements)


def test_make_setup_installs_every_extra():
    extras = [extra for extra in SETUP["options.extras_require"] if not extra.startswith("torch")]
    assert f".[{','.join(extras)}]" in (ROOT / "Makefile").read_text()


def test_the_serving_requirements_follow_setup_cfg():
    listed = [line for line in (ROOT / "requirements-serving.txt").read_text().splitlines() if not line.startswith("#")]
    for_training = ("torchrec", "fbgemm-gpu", "tensorboard", "duckdb", "numba", "grpcio")
    base = [line for line in BASE if Requirement(line).name not in for_training]
    assert sorted(listed) == sorted(base + SETUP["options.extras_require"]["serve"].split())


def test_the_cpu_redirect_satisfies_the_pin_and_equals_the_one_that_doctor_writes(tmp_path):
    project = tomllib.loads((ROOT / "cpu/pyproject.toml").read_text())["project"]
    (pin,) = (requirement for requirement in map(Requirement, BASE) if requirement.name == project["name"])
    assert project["version"] in pin.specifier
    with zipfile.ZipFile(write_redirect_wheel(tmp_path)) as wheel:
        written = metadata(wheel)
    assert (written["Name"], written["Version"]) == (project["name"], project["version"])
    matched = [f"torch=={release(DEFAULT_SET.torch)}.*", f"torchrec=={release(DEFAULT_SET.torchrec)}.*"]
    assert [*written.get_all("Requires-Dist"), *matched] == project["dependencies"]


def test_the_demo_data_is_the_published_split():
    folder = files("jagline.trainer.demo_data")
    assert [pq.read_metadata(str(folder / f"{name}.parquet")).num_rows for name in ("train", "test")] == [32561, 16281]
