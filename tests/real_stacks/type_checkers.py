"""pyright must find what mypy finds in the samples of tests/project/test_typing.py."""

import json
import subprocess
import sys

import pytest

from repository import ROOT, typed_samples

SOURCES = {
    **{name: (ROOT / "tests" / "project" / f"typing_{name}.py").read_text() for name in ("mistakes", "trees")},
    **{f"docs-{number}": code for number, code in enumerate(typed_samples())},
}


@pytest.mark.parametrize("name", SOURCES)
def test_pyright_reports_exactly_the_marked_lines(name, tmp_path):
    (tmp_path / "sample.py").write_text(SOURCES[name])
    # Strict mode rejects each lambda whose parameters have no known type, as those over a class's leaves do not.
    mode = "strict" if name.startswith("docs") and "lambda" not in SOURCES[name] else "standard"
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": mode}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600).stdout
    found = json.loads(output)["generalDiagnostics"]
    errors = {each["range"]["start"]["line"] for each in found if each["severity"] == "error"}
    assert errors == {n for n, line in enumerate(SOURCES[name].splitlines()) if line.endswith("# error")}, output
