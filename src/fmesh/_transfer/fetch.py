"""One rank's part in bringing regions of deferred or plain tensors to the ranks that ask for them.

Every rank knows every expression, so from what a receiver asks for, a sender works out the same pulls as it does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs
import torch

from fmesh._formats.lazy.deferred import Expression
from fmesh._job.messages import message
from fmesh._job.verdicts import Vote
from fmesh._plan.plan import Wanted
from fmesh._tensors.dtypes import DTYPE_NAMES, TORCH_DTYPES
from fmesh._transfer.mover import Tensors
from fmesh._transfer.pull_routes import PullRouter, PullSchedule
from fmesh._transfer.pulls import WantedCuts, Wave, plan_waves
from fmesh._transfer.schedule import Limits, Schedule

Carry: TypeAlias = Callable[[Schedule, Tensors], int]
"""Runs a schedule on some process group, and returns the bytes that this rank received."""


@message
@attrs.frozen
class Ask:
    """A region of an array that a rank wants."""

    name: str
    region: Sequence[Sequence[Sequence[int]]]
    dtype: str

    @classmethod
    def of(cls, wanted: Wanted) -> "Ask":
        return cls(wanted.array.name, wanted.region, DTYPE_NAMES[wanted.cast_to or wanted.array.form.read_as])


@attrs.frozen
class Fetch:
    """It holds no tensor, so it can be kept for a later call. All ranks have as many waves, though some are empty."""

    waves: Sequence[tuple[Wave, PullSchedule]]

    def run(
        self,
        shards: Mapping[int, torch.Tensor],
        wanted: Sequence[Wanted],
        outs: Sequence[torch.Tensor],
        device: torch.device,
        carry: Carry,
    ) -> int:
        """Returns the bytes received. If computing fails, it raises only after the last wave, since others wait."""
        size, paths = 0, [each.path for each in wanted]
        failure: Exception | None = None
        with torch.inference_mode():  # Only there may an inference engine's weights be written to.
            for wave, schedule in self.waves:
                tensors = dict(enumerate(outs)) | wave.allocate(device)
                size += carry(schedule.schedule, schedule.views(shards, tensors))
                try:
                    wave.finish(tensors, paths)
                except Exception as error:
                    failure = failure or error
                tensors.clear()
        if failure is not None:
            raise failure
        return size


def plan_fetch(
    votes: Sequence[Vote[Sequence[Ask]]], expression_of: Callable[[str], Expression], router: PullRouter, limits: Limits
) -> Fetch:
    """`votes` has what each set of ranks asks for, in the order of its tensors."""

    def cuts(ask: Ask) -> WantedCuts:
        region = tuple([tuple([(start, stop) for start, stop in runs]) for runs in ask.region])
        return WantedCuts(expression_of(ask.name), region, TORCH_DTYPES[ask.dtype])

    planned = [Vote(ranks, plan_waves(list(map(cuts, asks)), limits.round)) for ranks, asks in votes]
    found = []
    for number in range(max([len(waves) for _, waves in planned], default=0)):
        now = [Vote(ranks, waves[number]) for ranks, waves in planned if number < len(waves)]
        own = next((wave for ranks, wave in now if router.rank in ranks), Wave())
        found.append((own, router.schedule([Vote(ranks, wave.pulls) for ranks, wave in now], limits)))
    return Fetch(found)
