"""What `mypy --strict` makes of user code. Each line of the sample says what mypy must report there."""

import re
import subprocess
import sys
import typing
from unittest import mock

import pytest
import typing_trees

from harness import bound_run
from repository import ROOT, typed_samples

SOURCES = {
    **{file.stem: file.read_text() for file in sorted((ROOT / "tests" / "project").glob("typing_*.py"))},
    **{f"docs-{number}": code for number, code in enumerate(typed_samples())},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_mypy_reports_exactly_the_marked_lines(name, tmp_path):
    (tmp_path / "typing_sample.py").write_text(SOURCES[name])
    cache = ROOT / ".mypy_cache" / "sample"
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", f"--cache-dir={cache}", "typing_sample.py"]
    output = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600).stdout
    errors = {int(line) for line in re.findall(r"typing_sample.py:(\d+): error:", output)}
    revealed = {
        int(line): re.sub(r"\b(\w+\.)+", "", text)
        for line, text in re.findall(r'typing_sample.py:(\d+): note: Revealed type is "(.*)"', output)
    }
    lines = dict(enumerate(SOURCES[name].splitlines(), start=1))
    assert errors == {number for number, line in lines.items() if line.endswith("# error")}, output
    assert revealed == {number: line.split("# is ")[1] for number, line in lines.items() if "# is " in line}
    assert output.count(": error:") == len(re.findall(r"typing_sample.py:\d+: error:", output)), output


@pytest.mark.slow
def test_the_functional_example_passes_mypy_with_no_settings():
    cache = ROOT / ".mypy_cache" / "sample"
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", f"--cache-dir={cache}", "functional.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "examples", timeout=600)
    assert done.returncode == 0, done.stdout


def has_type(value, hint):
    """Whether a value is of this type, items included. The fields of a class are not looked at."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is typing.Any:
        return True
    if typing.is_typeddict(hint):
        return type(value) is dict and value.keys() == hint.__required_keys__
    if not isinstance(value, origin):
        return False
    if arguments and issubclass(origin, dict):
        return all(has_type(key, arguments[0]) and has_type(item, arguments[1]) for key, item in value.items())
    if origin is list or ... in arguments:
        return all(has_type(item, arguments[0]) for item in value)
    return origin is not tuple or (len(value) == len(arguments) and all(map(has_type, value, arguments)))


def test_the_types_that_checkers_infer_are_those_of_the_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not has_type({"a": [1]}, dict[str, list[str]]) and not has_type((1, 2), tuple[int, str])

    def checked(value, hint):
        assert has_type(value, hint), (value, hint)
        return value

    def job(backend):
        with mock.patch.object(typing_trees, "assert_type", side_effect=checked) as calls:
            typing_trees.main(backend)
        return calls.call_count

    assert bound_run(1, job) == [SOURCES["typing_trees"].count("assert_type(")]
