"""Finds out which ranks share a folder, and which local steps the hosts have between them."""

import collections
import contextlib
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from fmesh._checkpoint.local.record import AttemptRecord, Reached, newest_in, read_record
from fmesh._checkpoint.series_root import Step
from fmesh._core.errors import CheckpointError
from fmesh._core.threads import Unanswered, call_within
from fmesh._formats.file_names import DATA_FILE, MANIFEST
from fmesh._formats.native import manifest
from fmesh._formats.native.manifest import Head
from fmesh._formats.once.plan import Hosts
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._storage import writers
from fmesh._storage.interface import Storage, names_in
from fmesh._storage.local_folder import LocalFolder, local_folder_at

T = TypeVar("T")

STEP = re.compile(r"step-([0-9]+)-(fmesh-data-[0-9a-f]{16})")
"""The name of a local step's folder. A rewind uses numbers again, so it has the generation too."""


def folder_for(local: str, root: Storage) -> LocalFolder:
    """Returns this host's folder for one series. Several series may have one `local`."""
    return local_folder_at(local, f"series-{digest(root.location)[:16]}")


def name_of(number: int, generation: str) -> str:
    return f"step-{number}-{generation}"


def find_hosts(session: Session, folder: LocalFolder) -> Hosts:
    """Takes two steps. Ranks that can see one claim are one host, and a rank without a usable folder is its own."""
    name = session.step(lambda: None, lambda votes: f"host-{writers.new_name()}")

    def claim() -> int:
        return _unless_lost(session, folder, lambda: int(folder.first_claim(name, str(session.rank))), session.rank)

    hosts = session.step(claim, lambda votes: [list(ranks) for ranks, _ in votes])
    if any(ranks[0] == session.rank for ranks in hosts):
        _unless_lost(session, folder, lambda: folder.delete(name), None)
    return hosts


def _unless_lost(session: Session, folder: LocalFolder, action: Callable[[], T], otherwise: T) -> T:
    """A folder that is missing, fails or hangs counts as lost."""

    def checked() -> T:
        folder.check_is_private()
        return action()

    try:
        return call_within(session.peers.timeout.total_seconds() / 4, checked)
    except (CheckpointError, FileNotFoundError, Unanswered):
        return otherwise


@message
@attrs.frozen
class SeenManifest:
    location: str
    size: int
    head: Head
    file_count: int


@message
@attrs.frozen
class SeenStep:
    """What one host has of one step."""

    name: str
    files: Sequence[int]
    manifest: SeenManifest | None


@message
@attrs.frozen
class LocalStep:
    """What all hosts have of one committed step. Hosts go by their numbers."""

    number: int
    name: str
    manifest: SeenManifest
    """The manifest of the first of the `manifest_hosts`."""
    manifest_hosts: Sequence[int]
    copies: Sequence[tuple[int, Sequence[int]]]
    """For each data file that some host has: the rank that wrote it, and those hosts."""

    @property
    def generation(self) -> str:
        return self.manifest.head.generation

    @property
    def is_whole(self) -> bool:
        return len(self.copies) >= self.manifest.file_count

    def without(self, bad: set[tuple[int, int]]) -> "LocalStep":
        """Leaves out these copies, each given as the file's rank and the host."""
        left = [(file, [host for host in hosts if (file, host) not in bad]) for file, hosts in self.copies]
        return attrs.evolve(self, copies=[(file, hosts) for file, hosts in left if hosts])


@message
@attrs.frozen
class Survey:
    hosts: Hosts
    record: AttemptRecord | None
    """The root's record, unless it has none or has gone on without that attempt."""
    newest_in_root: Step | None
    steps: Sequence[LocalStep]
    """The steps of the recorded attempt, newest first, whole or not."""
    outdated: Sequence[int]
    """The numbers of that attempt's steps, if the root has gone on without it."""

    def newest_whole(self) -> LocalStep | None:
        return next((step for step in self.steps if step.is_whole), None)

    def check_may_save(self, number: int, root: Storage, own_attempt: str) -> None:
        """Refuses a job that has not resumed, if its step would take the place of another attempt's progress."""
        if self.record is not None and self.record.attempt != own_attempt and (newest := self.newest_whole()):
            Reached(newest.number, is_familiar=False).check_is_not_above(number, root)

    def is_newer(self, durable: Step | None, local: LocalStep) -> bool:
        """One step can be saved twice, and then the order of the saves decides."""
        if durable is None or self.record is None:
            return False
        places = self.record.place_of(durable) or 0, self.record.place_of_local(local.generation) or 0
        return (durable.number, places[0]) > (local.number, places[1])


def _look_at(folder: LocalFolder, name: str, generation: str) -> SeenStep:
    step, files, found = folder.below(name), [], None
    with contextlib.suppress(CheckpointError):
        files = [int(re.sub(r"\D", "", each)) for each in names_in(step, generation) if DATA_FILE.fullmatch(each)]
        head, sizes = manifest.read_head(step)
        if head.generation == generation:
            found = SeenManifest(step.location, step.size(MANIFEST), head, len(sizes))
    return SeenStep(name, files, found)


def _look(folder: LocalFolder) -> list[SeenStep]:
    return [_look_at(folder, name, found[2]) for name in names_in(folder) if (found := STEP.fullmatch(name))]


def steps_among(hosts: Hosts, votes: Sequence[Vote[Sequence[SeenStep]]], record: AttemptRecord) -> list[LocalStep]:
    """Returns one attempt's steps that have a manifest on some host, newest first."""
    numbers = {ranks[0]: number for number, ranks in enumerate(hosts)}
    by_name = collections.defaultdict(list)
    for host, seen in sorted((numbers[rank], seen) for ranks, seen in votes if seen for rank in ranks):
        for each in seen:
            by_name[each.name].append((host, each))
    steps = {}
    for name, found in by_name.items():
        described = [(host, each.manifest) for host, each in found if each.manifest is not None]
        if described and (place := record.place_of_local(described[0][1].head.generation)) is not None:
            copies = collections.defaultdict(list)
            for host, each in found:
                for file in each.files:
                    copies[file].append(host)
            number, manifest_hosts = int(name.split("-")[1]), [host for host, _ in described]
            steps[place] = LocalStep(number, name, described[0][1], manifest_hosts, sorted(copies.items()))
    return [steps[place] for place in sorted(steps, reverse=True)]


def take_survey(session: Session, root: Storage, folder: LocalFolder, hosts: Hosts) -> Survey:
    """Takes one step, in which the first rank of each host looks into its folder, and the leader into the root."""

    def unite(votes: Sequence[Vote[Sequence[SeenStep]]]) -> Survey:
        newest, record = newest_in(root), read_record(root)
        steps = [] if record is None else steps_among(hosts, votes, record)
        if record is not None and record.holds_beside(newest):
            return Survey(hosts, record, newest, steps, ())
        return Survey(hosts, None, newest, (), [step.number for step in steps])

    is_first = any(ranks[0] == session.rank for ranks in hosts)
    return session.step(lambda: _unless_lost(session, folder, lambda: _look(folder), []) if is_first else [], unite)
