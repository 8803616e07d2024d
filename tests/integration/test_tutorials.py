"""Runs the tutorials from their pages' own code blocks."""

import math
import os
import re
import shutil
from pathlib import Path

import matplotlib
import pandas as pd
import pytest

from support import TESTS
from support.manual import follow

DOCS = TESTS.parent / "docs"


@pytest.fixture(autouse=True)
def reader(tmp_path, monkeypatch):
    """An empty folder, no display, and no proxy between the page's client and its server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    matplotlib.use("agg")


def assert_the_code_made_the_plots(page):
    shown = set(re.findall(r"\]\(plots/(.*?)\)", page.read_text()))
    assert shown and shown == {path.name for path in Path().glob("*.png")}


@pytest.mark.slow
@pytest.mark.skipif("MOVIELENS_WHEEL" not in os.environ, reason="MOVIELENS_WHEEL does not name the tutorial's download")
def test_the_log_tutorial(capsys):
    shutil.copy(os.environ["MOVIELENS_WHEEL"], "recbole-1.2.1-py3-none-any.whl")
    page = DOCS / "tutorial-log.md"
    variables = follow(page)
    assert_the_code_made_the_plots(page)
    metrics = variables["metrics"]
    assert metrics["valid"]["ndcg@10"] > 1.5 * metrics["baselines"]["valid"]["popularity"]["ndcg@10"]
    assert "Toy Story 2 | The Matrix" in capsys.readouterr().out
    assert len(pd.read_parquet("collected.parquet")) == 100_003


@pytest.mark.slow
def test_the_table_tutorial(monkeypatch):
    """The page gets the first 500 rows of each file, on which there is no search, so that it runs in seconds."""
    read_parquet = pd.read_parquet
    monkeypatch.setattr(pd, "read_parquet", lambda path: read_parquet(path)[:500])
    page = DOCS / "tutorial-table.md"
    variables = follow(page)
    assert_the_code_made_the_plots(page)
    assert variables["metrics"]["test"]["auc"] > 0.75 and Path("report.html").is_file()
    score = variables["explained"]["score"]
    assert variables["answer"]["scores"] == [pytest.approx(score, abs=1e-5)]
    assert variables["logit"] == pytest.approx(math.log(score / (1 - score)), abs=1e-3)
