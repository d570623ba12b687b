"""The project's own files, for the tests that read them."""

import ast
import functools
import re
from pathlib import Path

import fmesh

ROOT = Path(__file__).parents[2]
SOURCE = Path(fmesh.__file__).parent
FILES = sorted(SOURCE.rglob("*.py"))


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def typed_samples():
    return [code for page in sorted((ROOT / "docs").rglob("typing.md")) for _, code in blocks(page, "python")]


@functools.cache
def nodes_of(file):
    return list(ast.walk(ast.parse(file.read_text())))


@functools.cache
def imports(file):
    """All of them, also those inside functions and under TYPE_CHECKING. A relative one starts with its dots."""
    return list(_imports(nodes_of(file)))


def _imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def private_attributes(file):
    nodes = nodes_of(file)
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr")]
    names |= {call.args[1].value for call in calls if isinstance(call.args[1], ast.Constant)}
    names |= {part for name in imports(file) if name.startswith("torch") for part in name.split(".")}
    return {name for name in names if re.fullmatch(r"_[^_].*", name)}


def own_names():
    """The private names that fmesh itself defines, and those of the standard library that it uses."""
    found = {"_fields", "_metadata", "_getframe", "_exit"}
    for file in FILES:
        for node in nodes_of(file):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found |= {node.attr} if getattr(node.value, "id", "") == "self" else set()
    return found


OWN_NAMES = own_names()
