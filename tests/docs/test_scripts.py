"""The examples and benchmarks take too long to run here, but they must fit what they import."""

import ast
import inspect
from functools import reduce

import pytest

from tests.docs.pages import ROOT

SCRIPTS = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/*.py")])
OURS = {"edgessm", *(script.stem for script in SCRIPTS)}


def imported(nodes):
    """The names that come from the package or from another script."""
    names = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name)
            if module.partition(".")[0] in OURS:
                exec(ast.unparse(node), {}, names)
    return names


def plain_calls(nodes):
    """Those of a dotted name that unpack no arguments."""
    for call in (x for x in nodes if isinstance(x, ast.Call)):
        parts = ast.unparse(call.func).split(".")
        unpacks = any(isinstance(x, ast.Starred) for x in call.args)
        unpacks |= any(x.arg is None for x in call.keywords)
        if all(map(str.isidentifier, parts)) and not unpacks:
            yield parts, call.args, {x.arg: x.value for x in call.keywords}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda x: str(x.relative_to(ROOT)))
def test_calls_fit_their_functions(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    nodes = list(ast.walk(ast.parse(script.read_text())))
    names = imported(nodes)
    for (first, *attributes), arguments, keywords in plain_calls(nodes):
        function = first in names and reduce(getattr, attributes, names[first])
        if inspect.isfunction(function):
            inspect.signature(function).bind(*arguments, **keywords)
