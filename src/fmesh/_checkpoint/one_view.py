"""Gives all ranks one view of a series, though its steps may change while they look."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from fmesh._binding.calls import Team
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks
from fmesh._job import background
from fmesh._job.messages import digest
from fmesh._job.verdicts import Vote
from fmesh._storage.interface import Storage

T = TypeVar("T")


def seen_by_all(team: Team, verb: str, root: Storage, look: Callable[[], T]) -> T:
    """Makes a collective call that gives every rank the first rank's result of `look`, which must be a message."""
    session = team.begin(verb)

    def look_for_all(votes: Sequence[Vote[str]]) -> Sequence[T]:
        """Looks only if the ranks' roots end in the same name. Hosts may mount one place differently."""
        return [look()] if len({name for _, name in votes}) == 1 else []

    def compare(votes: Sequence[Vote[T]]) -> T:
        if odd := [rank for ranks, seen in votes if digest(seen) != digest(votes[0].message) for rank in ranks]:
            raise CheckpointError(
                f"all ranks must use the same series, but the root of {name_ranks(odd)} has other steps than "
                f"{root.location} on rank {session.leader}.",
                ranks=odd,
            )
        return votes[0].message

    def steps() -> T:
        session.set_location(root.location)
        team.wait_for_background(session)
        background.wait_for(root.location)
        found = session.step(lambda: root.split()[1], look_for_all)
        return found[0] if found else session.step(look, compare)

    return session.carry_out(steps)
