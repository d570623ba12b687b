"""What `mypy --strict` makes of user code. Each line of the sample says what mypy must report there."""

import re
import subprocess
import sys
from pathlib import Path

SAMPLE = Path(__file__).parent / "typing_sample.py"


def test_mypy_reports_exactly_the_marked_lines(tmp_path):
    cache = Path(__file__).parents[1] / ".mypy_cache" / "sample"
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", f"--cache-dir={cache}", str(SAMPLE)]
    output = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600).stdout
    errors = {int(line) for line in re.findall(r"typing_sample.py:(\d+): error:", output)}
    revealed = {
        int(line): re.sub(r"\b(\w+\.)+", "", text)
        for line, text in re.findall(r'typing_sample.py:(\d+): note: Revealed type is "(.*)"', output)
    }
    lines = dict(enumerate(SAMPLE.read_text().splitlines(), start=1))
    assert errors == {number for number, line in lines.items() if line.endswith("# error")}, output
    assert revealed == {number: line.split("# is ")[1] for number, line in lines.items() if "# is " in line}
    assert output.count(": error:") == len(re.findall(r"typing_sample.py:\d+: error:", output)), output
