"""Whatever a page names exists: commands, options, Python's names, files and headings."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
from typer.main import get_command

from edgessm.cli import app
from tests.docs import pages
from tests.docs.pages import PAGES, ROOT

COMMANDS = get_command(app).commands
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")
pytestmark = pytest.mark.parametrize("page", PAGES)


def options_of(command):
    return {"--help"} | {name for p in command.params for name in (*p.opts, *p.secondary_opts)}


def test_command_lines_parse(page):
    for block in pages.blocks(page):
        for line in block.lines():
            if arguments := pages.arguments_of(line):
                COMMANDS[arguments[0]].make_context(line, arguments[1:])


def test_the_text_names_real_commands_and_options(page):
    scripts = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/*.py")]
    anywhere = set(OPTION.findall("".join(path.read_text() for path in scripts)))
    anywhere = anywhere.union(*map(options_of, COMMANDS.values()))
    for span in pages.code_spans(page):
        if call := re.match(r"edgessm ([a-z]+)", span):
            assert set(OPTION.findall(span)) <= options_of(COMMANDS[call[1]]), span
        elif span.startswith("--"):
            assert set(OPTION.findall(span)) <= anywhere, span


def test_python_parses_and_its_names_exist(page):
    sources = [block.text for block in pages.blocks(page) if block.language == "python"]
    for source in sources:
        ast.parse(source)
    text = " ".join([*sources, *pages.code_spans(page)])
    for name in re.findall(r"(?<![\w./])edgessm(?:\.\w+)+", text):
        pkgutil.resolve_name(name)


def test_links_and_paths_resolve(page):
    for link in pages.links(page):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = Path(page).parent / file if file else Path(page)
            assert (ROOT / target).exists(), link
            assert not anchor or anchor in pages.anchors(target), link
    text = (ROOT / page).read_text()
    for path in re.findall(r"(?<![\w/])(?:benchmarks|examples|scripts|tests)/[\w/.-]*\w", text):
        assert (ROOT / path).exists(), path
