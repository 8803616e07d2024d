"""Runs the manual's examples: `sh` blocks of jagline commands, `python` blocks, and `yaml` blocks."""

import ast
import pkgutil
import re
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from jagline.configs.reference import reference
from jagline.trainer.cli.training import _DEMO_DATA

from support import TESTS
from support.manual import blocks, follow, run_command

ROOT = TESTS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# The tutorials bring their own data, and have test_tutorials.py.
GUIDES = [page for page in PAGES if blocks(page) and not page.name.startswith("tutorial")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the manual takes as given: a reader's own data, and the demo's run."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("train.parquet", "test.parquet"):
        pq.write_table(pq.read_table(_DEMO_DATA / name).slice(0, 3000), folder / name)
    subprocess.run([sys.executable, ROOT / "examples" / "shop_log.py", folder], check=True, timeout=120)
    pq.write_table(pq.read_table(folder / "log.parquet", filters=[("user_id", "<", 40)]), folder / "log.parquet")
    script = [sys.executable, ROOT / "examples" / "make_pcvr.py", folder / "pcvr", "--rows=400", "--group-rows=100"]
    subprocess.run([*script, "--length-scale=0.02", "--max-vocab=50"], check=True, capture_output=True, timeout=120)
    run_command(
        ["train", "--data", str(folder / "train.parquet"), "--label", "label", "--out", str(folder / "runs" / "demo")]
    )
    return folder


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_the_examples_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    follow(page)


def anchors(page):
    """Returns the anchors that a git host gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == reference()


def test_the_benchmarks_and_examples_import_only_what_exists():
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/**/*.py")]
    names = {
        f"{node.module}.{alias.name}"
        for script in scripts
        for node in ast.walk(ast.parse(script.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jagline")
        for alias in node.names
    }
    assert "jagline.trainer.train" in names
    for name in sorted(names):
        pkgutil.resolve_name(name)
