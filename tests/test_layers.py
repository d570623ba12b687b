"""The rules of docs/architecture.md, checked on the source."""

import ast
import re
from pathlib import Path

import pytest

import fmesh

ROOT = Path(fmesh.__file__).parent
LAYERS = [
    {"_errors", "_text", "_inputs", "_value", "_factors", "_rank_order", "_layout", "_universe", "_mesh", "_version"},
    {"_collector", "_containers", "_tree", "tree", "_sharding"},
    {"_torch"},
    {"_binding"},
    {"_checkpoint"},
    {"_display", "_cli", "dcp", "__main__", "__init__"},
]
TORCH_FREE = 2
FILES = sorted(ROOT.rglob("*.py"))
each_file = pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(ROOT)))


def layer_of(name):
    return next(index for index, layer in enumerate(LAYERS) if name.removesuffix(".py") in layer)


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_attributes(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr")]
    names |= {call.args[1].value for call in calls if isinstance(call.args[1], ast.Constant)}
    names |= {part for name in imports(file) if name.startswith("torch") for part in name.split(".")}
    return {name for name in names if re.fullmatch(r"_[^_].*", name)}


def own_names():
    """The private names that fmesh itself defines, and those of the standard library that it uses."""
    found = {"_fields", "_metadata", "_getframe"}
    for file in FILES:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef):
                found.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found |= {node.attr} if getattr(node.value, "id", "") == "self" else set()
    return found


OWN_NAMES = own_names()


@each_file
def test_a_module_keeps_to_its_layer(file):
    layer = layer_of(file.relative_to(ROOT).parts[0])
    source = file.read_text()
    for name in imports(file):
        package, _, rest = name.partition(".")
        if package == "fmesh":
            assert layer_of(rest.split(".")[0] or "__init__") <= layer, name
        assert layer >= TORCH_FREE or package not in ("torch", "numpy"), name
    assert layer >= TORCH_FREE or not re.search(r"type: *ignore|\bcast\b", source)
    if file.parent.name != "_torch":
        assert not private_attributes(file) - OWN_NAMES
