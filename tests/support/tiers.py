"""Jobs on simulated hosts, each of which is a folder, and a state whose right values follow from its step."""

import logging
import shutil

import torch

import fmesh

from compare import assert_same
from harness import bound_run, grid, put, same_on_all

ROWS = 48


def state(backend, step, *, spec=("dp",)):
    mesh = fmesh.make_mesh((backend.world_size,), ("dp",))
    whole = {"w": grid(ROWS, 12) + step, "v": grid(ROWS, 12, dtype=torch.float64) * step}
    return {name: put(each, mesh, backend, *spec) for name, each in whole.items()} | {"b": grid(3) - step, "step": step}


class Warnings(logging.Handler):
    """What this process logs from now on."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []
        logging.getLogger("fmesh").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


class Cluster:
    """`hosts` has a letter for each rank, which names its host."""

    def __init__(self, folder, root=None):
        self.folder, self.root = folder, root or folder / "root"

    def series(self, host, **options):
        return fmesh.Series(self.root, local=self.folder / host, **options)

    def run(self, hosts, job, **options):
        return bound_run(len(hosts), lambda backend: job(self.series(hosts[backend.rank]), backend), **options)

    def train(self, hosts, steps, durable=()):
        """Resumes, and saves these steps. Returns the step that it resumed, and what the first rank warned of."""

        def job(series, backend):
            warnings, resumed = Warnings(), checked_resume(series, backend)
            for step in steps:
                series.save_async(step, state(backend, step), backend, durable=step in durable)
            return resumed, warnings.lines

        found = self.run(hosts, job)
        return same_on_all([resumed for resumed, _ in found]), " ".join(found[0][1])

    def resume(self, hosts):
        return self.train(hosts, ())

    def lose(self, *hosts):
        for host in hosts:
            shutil.rmtree(self.folder / host)

    def steps_on(self, host):
        return sorted(int(each.name.split("-")[1]) for each in (self.folder / host).glob("*/step-*"))

    def files_on(self, host, step):
        return sorted((self.folder / host).glob(f"*/step-{step}-*/*/rank-*"))


def checked_resume(series, backend, **options):
    target = state(backend, -1, **options)
    saved = series.resume(target, backend)
    assert_same(target, state(backend, -1 if saved is None else saved.step, **options))
    return saved and saved.step
