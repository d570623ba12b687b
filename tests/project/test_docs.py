"""Runs the code in the README, the docs and the docstrings."""

import ast
import contextlib
import doctest
import inspect
import json
import os
import re
import shlex
from pathlib import Path

import pytest
import torch

import fmesh
import fmesh.dcp
from fmesh._cli import main

from harness import bound_run, run
from mock_store import MockStore
from repository import FILES, ROOT, blocks, nodes_of
from stored import FIXTURES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def check_examples(test):
    complaints = []
    doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=complaints.append, clear_globs=False)
    assert not complaints, "".join(complaints)


def execute(page):
    names = {}
    for language, code in blocks(page, "python", "pycon"):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            check_examples(test := doctest.DocTestParser().get_doctest(code, names, page.name, None, 0))
            names.update(test.globs)
    return names


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "pycon")], ids=lambda page: str(page.relative_to(ROOT))
)
def test_a_pages_code_runs_on_four_ranks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def job(rank):
        torch.manual_seed(100 + rank)  # Forked ranks would share a generator's state, which torchrun's do not.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", MASTER_ADDR="127.0.0.1")
        execute(page)

    with MockStore().for_ranks() if "s3://" in str(blocks(page, "python")) else contextlib.nullcontext():
        run(4, job)
    for _, session in blocks(page, "console"):
        command, expected = session.split("\n", 1)
        assert main(shlex.split(command.removeprefix("$ fmesh "))) == 0
        assert capsys.readouterr().out.replace(str(tmp_path.resolve()), "...") == expected


def test_the_docstrings_examples():
    trees = [ast.parse(file.read_text()) for file in Path(fmesh.__file__).parent.rglob("*.py")]
    owners = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    examples = [(node.name, text) for node in owners if ">>>" in (text := ast.get_docstring(node) or "")]
    assert len(examples) > 10
    for name, text in examples:
        check_examples(doctest.DocTestParser().get_doctest(text, {"fmesh": fmesh, "torch": torch}, name, None, 0))


def test_the_formats_own_verifier_accepts_what_we_write(tmp_path):
    verify = execute(ROOT / "docs" / "format.md")["verify"]
    for version in (1, 2):
        verify(FIXTURES / f"version-{version}" / "checkpoint")
    fmesh.save(tmp_path, [torch.randint(256, (size,), dtype=torch.uint8) for size in (1, 32767, 32768, 600_001)])
    verify(tmp_path)


def test_the_formats_sample_is_what_we_write(tmp_path):
    def job(backend):
        sharding = fmesh.NamedSharding(fmesh.make_mesh((2,), ("dp",)), fmesh.P("dp"))
        rows = fmesh.device_put(torch.ones(3, 2), sharding, backend)
        fmesh.save(tmp_path, {"w": rows, "cursor": fmesh.PerRank(backend.rank), "step": 7}, backend)

    bound_run(2, job)
    [(_, sample)] = blocks(ROOT / "docs" / "format.md", "json")
    assert json.loads((tmp_path / "fmesh-manifest.json").read_text())["tree"] == json.loads(sample)


def test_the_errors_that_the_manual_quotes_are_in_the_source():
    constants = [node.value for file in FILES for node in nodes_of(file) if isinstance(node, ast.Constant)]
    texts = [each for each in constants if isinstance(each, str)]
    quoted = re.findall(r'^### "(.*)"$', (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 15
    assert [each for each in quoted if not any(each in text for text in texts)] == []


def test_each_public_name_says_whether_it_is_collective():
    for module in (fmesh, fmesh.tree, fmesh.dcp):
        assert {name for name in vars(module) if not name.startswith("_")} - {"dcp", "integrations"} == set(
            module.__all__
        )
        for name in set(module.__all__) - {"Path"}:  # An alias of tuple.
            value = getattr(module, name)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            assert re.search(
                r"." if is_error else r"\b(Collective|Local|is collective|(is|are) local)\b", value.__doc__
            )
            if isinstance(value, type) and module is not fmesh.dcp:
                for key, member in vars(value).items():
                    is_method = inspect.isfunction(member) or isinstance(member, property)
                    assert key.startswith("_") or not is_method or member.__doc__, (name, key)


def anchors(page):
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in re.findall("# (.*)", page.read_text().lower())]


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / file).exists(), (page.name, file)
            assert not anchor or anchor in anchors(page.parent / file), (page.name, file, anchor)
