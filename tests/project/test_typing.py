"""What `mypy --strict` makes of user code. Each line of the sample says what mypy must report there."""

import re
import subprocess
import sys

import pytest

from repository import ROOT, blocks

SOURCES = {
    "sample": (ROOT / "tests" / "project" / "typing_sample.py").read_text(),
    "docs": blocks(ROOT / "docs" / "typing.md", "python")[0][1],
    "coordinate": blocks(ROOT / "docs" / "typing.md", "python")[1][1],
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
