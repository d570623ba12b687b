import importlib
import itertools
import json
import logging
import os
import re
import signal
import sys

import pytest

import fmesh
from fmesh._formats import suppliers

from compare import damage_last_array, data_files
from harness import run, run_python, run_script
from repository import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "last_words"),
    [
        pytest.param("resume", "The losses are bit-equal.", marks=pytest.mark.slow),
        pytest.param("reshard", "The losses agree.", marks=pytest.mark.slow),
        pytest.param("functional", "The losses agree.", marks=pytest.mark.slow),
        ("moe_views", "Three views took 2 new groups on each rank."),
    ],
)
def test_an_example_runs_as_a_script(name, last_words):
    assert last_words in run_script(EXAMPLES / f"{name}.py")


@pytest.mark.slow
def test_the_actors_learn_through_the_learners_weights_and_the_learners_resume(tmp_path):
    def rewards():
        return re.findall(r"step (\d+): reward (\S+)", run_script(EXAMPLES / "actor_learner.py", tmp_path))

    first = rewards()
    assert [int(step) for step, _ in first] == [10, 20, 30, 40, 50, 60] and float(first[-1][1]) > 0.8
    fmesh.delete(tmp_path / "step-60")
    assert rewards() == first[-1:]


@pytest.mark.slow
def test_a_learner_goes_on_learning_after_one_of_its_engines_is_launched_again():
    output = run_python(EXAMPLES / "learner_and_engines.py")
    assert re.search("step 1[23]: .*'engine-1' has died", output)
    assert float(re.findall(r"step 30: reward (\S+)", output)[0]) > 0.8


@pytest.mark.slow
def test_resume_runs_under_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert "The losses are bit-equal." in run_python(*torchrun, EXAMPLES / "resume.py")


def train(ranks, root, signals=None):
    """The losses by step. `signals` says for a step which ranks get which signal just before it."""
    log = root.with_suffix(".log")

    def job(rank):
        sys.path.insert(0, str(EXAMPLES))
        example = importlib.import_module("train")
        logging.basicConfig(filename=log if rank == 0 else os.devnull, filemode="w", level=logging.INFO, force=True)
        train_step, steps = example.train_step, itertools.count(1)

        def interrupted(*args):
            victims, number = (signals or {}).get(next(steps), ((), None))
            if rank in victims:
                os.kill(os.getpid(), number)
            return train_step(*args)

        example.train_step = interrupted
        example.main("cpu", str(root), 16, 2)

    run(ranks, job, may_die=range(ranks) if signals else ())
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", log.read_text())}


@pytest.mark.slow
def test_train_goes_on_after_a_kill_a_sigterm_and_damage_as_if_it_had_not_stopped(tmp_path):
    expected, root = train(4, tmp_path / "unbroken"), tmp_path / "broken"
    series = fmesh.Series(root)
    assert list(expected) == list(range(1, 17)) and expected[16] < expected[1] / 2

    train(4, root, {7: (range(4), signal.SIGKILL)})
    first = series.latest().step + 1
    assert first in (5, 7)  # The save of step 6 was under way.
    found = train(4, root, {9 - first: ([2], signal.SIGTERM)})  # It is heard one step later.
    assert found == {step: expected[step] for step in range(first, 10)}
    assert [each.step for each in series.list()] == [6, 8, 9]

    damage_last_array(data_files(root / "step-9")[0])
    found = train(3, root)
    assert found == pytest.approx({step: expected[step] for step in range(9, 17)}, rel=1e-4)
    assert sorted(os.listdir(root)) == ["step-12", "step-14", "step-16"]


def test_train_stops_at_a_step_whose_file_is_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setattr(suppliers, "cache_patience", lambda timeout: 0)
    run_script(EXAMPLES / "train.py", tmp_path, "--steps=2", "--save-every=1", "--ranks=1")
    (file := data_files(tmp_path / "step-2")[0]).rename(tmp_path / ".away")
    with pytest.raises(AssertionError, match="may be out of reach"):
        train(1, tmp_path)
    (tmp_path / ".away").rename(file)
    assert fmesh.load(fmesh.Series(tmp_path).latest())["step"] == 2


@pytest.mark.slow
def test_train_runs_with_plain_python(tmp_path):
    assert "Finished at step 3." in run_python(EXAMPLES / "train.py", tmp_path, "--steps=3", "--ranks=2")


@pytest.mark.slow
def test_train_under_torchrun_survives_a_killed_rank_and_a_smaller_world(tmp_path):
    for ranks, steps, fatal_step in [(3, 9, 6), (2, 16, 0)]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
        script = ROOT / "tests/project/restarted_train.py"
        run_python(*torchrun, f"--nproc-per-node={ranks}", script, tmp_path, steps, fatal_step)
    attempts, losses, samples = {}, {}, {}
    for attempt, step, loss, indices in map(json.loads, (tmp_path / "steps.jsonl").read_text().splitlines()):
        if attempts.get(step) != attempt:  # A step that was not saved is taken again, and only that one counts.
            attempts[step], samples[step] = attempt, []
        losses[step] = loss
        samples[step] += indices
    assert set(attempts.values()) == {"9-0", "9-1", "16-0"}
    used = [index for each in samples.values() for index in each]
    assert len(used) == len(set(used)) == 16 * 24
    expected = train(3, tmp_path / "unbroken")
    assert losses == pytest.approx(expected, rel=1e-4)
    assert [f"{losses[step]:.9f}" for step in range(1, 10)] == [f"{expected[step]:.9f}" for step in range(1, 10)]
