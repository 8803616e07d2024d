"""MkDocs hooks: they add the repository's top-level pages, and generate the API and command references."""

import inspect
import re
from pathlib import Path
from typing import Any

import typer
from exports import lazy_exports_of
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from jagline.trainer.cli.app import app

ROOT = Path(__file__).parents[2]
FOLDERS = ("batches", "configs", "embeddings", "trainer")
# The pages that lie outside docs/, by their names on the site.
TOP_LEVEL_PAGES = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
PUBLIC_PACKAGES = ("trainer", "trainer.models", "batches", "configs")
# These classes have most of their methods from a base class that is not exported.
WITH_INHERITED_MEMBERS = ("JaglineClassifier", "JaglineRegressor")


def on_startup(**kwargs: Any) -> None:
    """Links the four folders under one name, as an install has them, since Griffe reads files and not imports.

    It must come before the config is read, because mkdocstrings ignores a search path that does not exist by then.
    """
    package = ROOT / "build" / "docs" / "jagline"
    package.mkdir(parents=True, exist_ok=True)
    (package / "__init__.py").touch()
    for folder in FOLDERS:
        (package / folder).unlink(missing_ok=True)
        (package / folder).symlink_to(ROOT / folder)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the files outside docs/ that the pages link to."""
    for name, source in TOP_LEVEL_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    for path in (ROOT / "deploy").iterdir():
        files.append(File.generated(config, f"deploy/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **kwargs: Any) -> str:
    """Adapts a page that is written for a git host, and completes the two references."""
    markdown = re.sub(r"\]\((docs|\.\.)/", "](", markdown).replace("](README.md", "](index.md")
    # A git host needs the pipes in a table's code escaped, while Python-Markdown would show the backslashes.
    markdown = re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown, flags=re.MULTILINE)
    if page.file.src_uri == "api.md":
        return markdown + api_reference()
    if page.file.src_uri == "commands.md":
        return markdown + command_reference()
    return markdown


def api_reference() -> str:
    """Returns a section for each public package, with an instruction to mkdocstrings for each name that it exports."""
    sections = []
    for package in PUBLIC_PACKAGES:
        names = lazy_exports_of(ROOT.joinpath(*package.split("."), "__init__.py"))
        sections.append(f"## jagline.{package}")
        for name in names:
            options = "\n    options: {inherited_members: true}" if name in WITH_INHERITED_MEMBERS else ""
            sections.append(f"::: jagline.{package}.{name}{options}")
    return "\n" + "\n\n".join(sections)


def command_reference() -> str:
    """Returns a section for each command, with its usage and a table of its arguments and options."""
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"jagline {name}")
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        table = ["| argument or option | meaning |", "|---|---|"]
        for parameter in command.params:
            if record := parameter.get_help_record(context):
                spelling, meaning = record
                table.append(f"| `{spelling}` | {_as_table_cell(meaning)} |")
        sections += [f"## jagline {name}", inspect.cleandoc(command.help), f"```text\n{usage}\n```", "\n".join(table)]
    return "\n" + "\n\n".join(sections)


def _as_table_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "&#124;").replace("[", "&#91;").replace("<", "&lt;")
