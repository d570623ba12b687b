"""examples/train.py as a rank under torchrun. It records its samples, and rank 1 is killed once before a given step."""

import json
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import train

import common

folder, steps, fatal_step = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
samples, sequence, train_step = [], common.sequence, train.train_step


def recorded_step(model, optimizer, *args):
    step = 1 + int(next(iter(optimizer.state.values()), {"step": 0})["step"])
    if (rank, attempt, step) == ("1", "0", fatal_step):
        os.kill(os.getpid(), signal.SIGKILL)
    loss = train_step(model, optimizer, *args)
    with open(folder / "steps.jsonl", "a") as log:
        log.write(json.dumps([f"{steps}-{attempt}", step, loss, samples]) + "\n")
    samples.clear()
    return loss


common.sequence = lambda index: samples.append(index) or sequence(index)
train.train_step = recorded_step
train.main("cpu", str(folder / "run"), steps, 2)
