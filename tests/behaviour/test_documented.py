"""The examples of docs/semantics.md, typed into a shell on each node."""

import contextlib
import re
import subprocess

import pytest

from harness import REPOSITORY, clean_environment

PAGE = (REPOSITORY / "docs/semantics.md").read_text()
EXAMPLES = re.findall(r"^```console\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
assert EXAMPLES


@contextlib.contextmanager
def shell(place, directory):
    """Yields a function that runs one line and returns all that it printed."""

    def type_in(line):
        print(f"{line}\necho END", file=bash.stdin, flush=True)
        printed = ""
        while not (next_line := bash.stdout.readline()).startswith("END"):
            assert next_line, "the shell has ended"
            printed += next_line
        return printed

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = clean_environment(LC_ALL="C")
    with subprocess.Popen([*place.prefix, "bash"], **pipes, text=True, env=environment) as bash:
        try:
            assert type_in(f"mkdir -p {place.mount / directory} && cd $_") == ""
            yield type_in
        finally:
            bash.kill()


@pytest.mark.parametrize("example", EXAMPLES, ids=range(1, len(EXAMPLES) + 1))
def test_an_example_prints_what_the_page_shows(places, directory, example):
    with shell(places[0], directory) as node0, shell(places[1], directory) as node1:
        transcript = ""
        for prompt, node, line in re.findall(r"^(node([01])\$ )(.*)", example, re.MULTILINE):
            transcript += f"{prompt}{line}\n{[node0, node1][int(node)](line)}"
    assert transcript == example
