"""Runs the manual's examples: `sh` blocks of jagline commands, `python` blocks, and `yaml` blocks."""

import ast
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import typer

from jagline.configs import load_config
from jagline.configs.reference import reference
from jagline.configs.yaml_text import parse_yaml
from jagline.trainer.cli.app import app
from jagline.trainer.cli.options import spread_values
from jagline.trainer.cli.training import _DEMO_DATA

from support import TESTS, finish, free_port, jagline_command, jobs, start

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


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
    run(["train", "--data", str(folder / "train.parquet"), "--label", "label", "--out", str(folder / "runs" / "demo")])
    return folder


def run(arguments):
    assert not typer.main.get_command(app).main(spread_values(arguments), "jagline", standalone_mode=False)


def ask_the_server(arguments, curls):
    import httpx

    port = free_port()
    server = start(jagline_command(*arguments, "--port", port))

    def answers():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        jobs.wait_for(answers, server)
        for curl in curls:
            request, path = json.loads(shlex.split(curl)[-1]), re.search(r":8000(/\w+)", curl)[1]
            response = httpx.post(f"http://127.0.0.1:{port}{path}", json=request, trust_env=False)
            assert response.is_success, response.text
            if path == "/predict":
                scores = response.json()["scores"]
                assert len(scores) == len(request["rows"]) and all(0 < score < 1 for score in scores)
    finally:
        server.terminate()
        finish(server)


@every_page
def test_the_examples_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    names = {}
    for language, code in blocks(page):
        if language == "yaml":
            assert load_config(parse_yaml(code, page.name)) != load_config()
        elif language == "python" and (saved := re.match(r"# (\w+\.py)\n", code)):
            (tmp_path / "work" / saved[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                command, *arguments = shlex.split(line, comments=True) if "jagline " in line else [""]
                if command.endswith("jagline") and arguments[0] != "serve":
                    run(arguments)
                elif command.endswith("jagline") and (
                    curls := re.findall(r"^curl .*?'$", page.read_text(), re.M | re.S)
                ):
                    ask_the_server(arguments, curls)


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert path.exists() and (not anchor or anchor in [re.sub(r"\W+", "-", text.lower()) for text in headings])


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
