"""Follows a page of the manual as its reader would."""

import json
import re
import shlex
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer

from jagline.configs import load_config
from jagline.configs.yaml_text import parse_yaml
from jagline.trainer.cli.app import app
from jagline.trainer.cli.options import spread_values

from support import finish, free_port, jagline_command, jobs, start

_DOCUMENTED_ADDRESS = "localhost:8000"


def blocks(page):
    """Returns the language and the code of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_command(arguments):
    assert not typer.main.get_command(app).main(spread_values(arguments), "jagline", standalone_mode=False)


def follow(page):
    """Runs the page's examples in the current folder, and returns the variables that its Python code has set.

    `yaml` blocks are loaded as configs, and of `sh` blocks the jagline commands run. A `python` block that starts with
    a file's name in a comment is saved as that file. A server runs until the page ends, if the page asks it anything.
    """
    variables = {}
    port = free_port()
    with ExitStack() as servers:
        for language, code in blocks(page):
            if language == "yaml":
                assert load_config(parse_yaml(code, page.name)) != load_config()
            elif language == "python" and (file_name := re.match(r"# (\w+\.py)\n", code)):
                Path(file_name[1]).write_text(code)
            elif language == "python":
                exec(compile(code.replace(_DOCUMENTED_ADDRESS, f"127.0.0.1:{port}"), str(page), "exec"), variables)
            elif language == "sh":
                for arguments in _jagline_commands(code):
                    if arguments[0] != "serve":
                        run_command(arguments)
                    elif _DOCUMENTED_ADDRESS in page.read_text():
                        servers.enter_context(_serving(arguments, port))
                        _send_curl_requests(page, port)
    return variables


def _jagline_commands(script):
    lines = [line for line in script.replace("\\\n", "").splitlines() if "jagline " in line]
    commands = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in commands if words and words[0].endswith("jagline")]


@contextmanager
def _serving(arguments, port):
    import httpx

    def answers():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    server = start(jagline_command(*arguments, "--port", port))
    try:
        jobs.wait_for(answers, server)
        yield
    finally:
        server.terminate()
        finish(server)


def _send_curl_requests(page, port):
    import httpx

    for curl in re.findall(r"^curl .*?'$", page.read_text(), re.MULTILINE | re.DOTALL):
        request = json.loads(shlex.split(curl)[-1])
        path = re.search(r":8000(/\w+)", curl)[1]
        response = httpx.post(f"http://127.0.0.1:{port}{path}", json=request, trust_env=False)
        assert response.is_success, response.text
        if path == "/predict":
            scores = response.json()["scores"]
            assert len(scores) == len(request["rows"]) and all(0 < score < 1 for score in scores)
