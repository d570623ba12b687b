"""examples/train.py under two real torchrun agents. One is lost with its local folder. Run it with .ci/cluster."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from harness import run_script
from repository import ROOT

TRAIN, STEPS = ROOT / "examples" / "train.py", 80


def losses_in(text):
    return [(int(step), float(loss)) for step, loss in re.findall(r"step (\d+): loss (\S+)", text)]


def kill_with_workers(agent):
    workers = [pid for file in Path(f"/proc/{agent.pid}/task").glob("*/children") for pid in file.read_text().split()]
    for pid in (agent.pid, *map(int, workers)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    agent.wait()


def test_a_run_goes_on_from_its_last_step_after_losing_a_host(tmp_path):
    expected = dict(losses_in(run_script(TRAIN, tmp_path / "unbroken", f"--steps={STEPS}", "--ranks=4")))
    listener, log, agents = socket.create_server(("127.0.0.1", 0)), tmp_path / "log", []
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    def start(host):
        torchrun = f"""-m torch.distributed.run --nnodes=2 --nproc-per-node=2 --max-restarts=3 --local-addr=127.0.0.1
            --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{store.port} --rdzv-conf=is_host=0,keep_alive_interval=2"""
        script = [TRAIN, tmp_path / "run", f"--steps={STEPS}", "--save-every=1000", f"--local-folder={tmp_path / host}"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        # Without this, an agent that stays never tells a new one the workers' address, and both time out.
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with log.open("a") as output:
            command = [sys.executable, *torchrun.split(), *script]
            agents.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))

    try:
        start("stays")
        start("is lost")
        deadline = time.monotonic() + 240
        while "step 20:" not in log.read_text():
            assert time.monotonic() < deadline and agents[0].poll() is None, log.read_text()
            time.sleep(0.02)
        kill_with_workers(agents[1])
        shutil.rmtree(tmp_path / "is lost")
        assert os.listdir(tmp_path / "run") == ["fmesh-local.json"]
        start("is new")
        assert [agents[index].wait(300) for index in (0, 2)] == [0, 0], log.read_text()
    finally:
        for agent in agents:
            if agent.poll() is None:
                kill_with_workers(agent)

    found = losses_in(log.read_text())
    assert re.search(r"restored \S+stays/series-\w+/step-", log.read_text())
    assert STEPS <= len(found) <= STEPS + 2  # At most the step in training and the one being saved are done again.
    assert dict(found) == pytest.approx(expected, rel=1e-6)
