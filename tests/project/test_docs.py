"""Runs the code in the README, the docs and the docstrings."""

import ast
import doctest
import inspect
import json
import operator
import re
import shlex
from pathlib import Path

import pytest
import torch

import fmesh
import fmesh.dcp
from fmesh._cli import main
from fmesh.integrations import transformers as with_transformers

from harness import bound_run, run
from repository import ROOT, blocks
from stored import FIXTURES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    "page", [page for page in PAGES if blocks(page, "python", "pycon")], ids=lambda page: page.name
)
def test_a_pages_code_runs_on_four_ranks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def job(rank):
        torch.manual_seed(100 + rank)  # Forked ranks would share a generator's state, which torchrun's do not.
        execute(page)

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


def test_the_api_page_has_every_name_with_its_real_signature():
    page = (ROOT / "docs" / "api.md").read_text()
    for name in [*fmesh.__all__, *(f"tree.{name}" for name in fmesh.tree.__all__)]:
        assert re.search(rf"`(fmesh\.)?{name}[`(]", page), name
    owners = dict.fromkeys(with_transformers.__all__, with_transformers)
    for name, written in re.findall(r"`([\w.]+)(\(.*?\))`", page):
        if name != "get":  # Its default has no spelling.
            parameters = inspect.signature(operator.attrgetter(name)(owners.get(name, fmesh))).parameters.values()
            bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
            assert str(inspect.Signature(bare)) == written, name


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
