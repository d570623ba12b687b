import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_python(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **options) as process:
        try:
            output = process.communicate(timeout=300)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize(
    ("name", "last_words"),
    [
        ("resume", "The losses are bit-equal."),
        ("reshard", "The losses agree."),
        ("moe_views", "Three views took 2 new groups on each rank."),
        ("actor_learner", "Actors and learners hold the same weights, in universes that do not mix."),
    ],
)
def test_an_example_runs_with_plain_python(name, last_words):
    assert last_words in run_python(EXAMPLES / f"{name}.py")


def test_resume_runs_under_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert "The losses are bit-equal." in run_python(*torchrun, EXAMPLES / "resume.py")
