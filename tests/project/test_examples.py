import pytest

from harness import run_python
from repository import ROOT

EXAMPLES = ROOT / "examples"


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
