"""The sink of a local save.

Each host first gives its oldest step's folder the new step's name, so that the files' pages are used again. Then each
rank writes its file, and sends it to its partner. The manifest goes to the hosts only once all files exist twice, so a
step that has one anywhere survives the loss of any host.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import attrs

from fmesh._binding.calls import Team
from fmesh._checkpoint import retention, series_root
from fmesh._checkpoint.local import partners as plan
from fmesh._checkpoint.local.partners import Partners
from fmesh._checkpoint.local.record import Attempt, Reached, place_in
from fmesh._checkpoint.local.supplier import publish_manifest
from fmesh._checkpoint.local.survey import STEP, find_hosts, name_of, take_survey
from fmesh._checkpoint.retention import StepKeeper
from fmesh._core.errors import CheckpointError, LocalTierFailed, LocalTierStuck
from fmesh._core.threads import Unanswered, call_within
from fmesh._formats.file_names import MANIFEST, data_file
from fmesh._formats.native import generations
from fmesh._formats.native.manifest import FileRecord, Head
from fmesh._formats.once.plan import Hosts
from fmesh._job.channel import Channel, ChannelBroken
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch
from fmesh._job.verdicts import Vote
from fmesh._save.driver import SaveOptions, check_same_call
from fmesh._save.duties import Metrics
from fmesh._save.sink import Begun, SaveSink, WriteFile
from fmesh._storage.interface import Storage, names_in, where
from fmesh._storage.local_folder import LocalFolder

T = TypeVar("T")

_log = logging.getLogger("fmesh")


class Links(NamedTuple):
    hosts: Hosts
    partners: Partners
    channel: Channel | None
    """On one host there is none."""


@attrs.define
class LocalTier:
    """What a rank keeps between the saves of one series."""

    root: Storage
    """The root as it was last found. A local save does not look it up, since its file system may be slow."""
    folder: LocalFolder
    attempt: Attempt = attrs.Factory(Attempt)
    links: Links | None = None
    """These are made by the first save, and again after one has failed."""
    has_told_of_one_host: bool = False
    is_stuck: bool = False
    """Whether a save has outlasted the timeout. No further one is then begun."""
    lost_calls: list[int] = attrs.Factory(list)
    """The calls that failed with LocalTierFailed. A later save stands for them, so they are not raised."""


@message
@attrs.frozen
class ReadyToSave:
    options: SaveOptions
    has_links: bool
    has_surveyed: bool


@message
@attrs.frozen
class LocalOpening:
    generation: str
    must_link: bool
    must_survey: bool


class LocalSink(SaveSink):
    _links: Links
    _step: LocalFolder

    def __init__(self, team: Team, tier: LocalTier, generation: str, options: SaveOptions, keeper: StepKeeper) -> None:
        self._team, self._tier, self._attempt, self._root = team, tier, tier.attempt, tier.root
        self._options, self._keeper, self._number = options, keeper, options.step or 0
        # Ranks compare this name, so until `open` it must not depend on the host's folder.
        self.generation, self.location = generation, f"{where(tier.root, series_root.folder_of(self._number))} (local)"
        self._manifest = b""

    def _in_folder(self, session: Session, action: Callable[[], T]) -> T:
        """Runs work on the folder and the channel. If that fails or hangs, the channel closes, so no partner waits."""
        tier = self._tier
        try:
            return call_within(session.peers.timeout.total_seconds(), action)
        except BaseException as error:
            links, tier.links = tier.links, None
            if links is not None and links.channel is not None:
                links.channel.close()
            if isinstance(error, Unanswered):
                tier.is_stuck = True
                raise LocalTierStuck(f"a save to {tier.folder.location} has outlasted the timeout.") from None
            if isinstance(error, CheckpointError | ChannelBroken | OSError):
                raise LocalTierFailed(str(error)) from error
            raise

    def open(self, session: Session) -> None:
        tier, attempt = self._tier, self._attempt

        def get_ready() -> ReadyToSave:
            if tier.links is None:
                self._in_folder(session, tier.folder.make)
            return ReadyToSave(self._options, tier.links is not None, attempt.has_surveyed)

        def decide(votes: Sequence[Vote[ReadyToSave]]) -> LocalOpening:
            check_same_call(self._options, votes)
            if not attempt.is_recorded:
                self._check_root()
            ready = [each for _, each in votes]
            has_links, has_surveyed = all(each.has_links for each in ready), all(each.has_surveyed for each in ready)
            return LocalOpening(self.generation, not has_links, not has_surveyed)

        opening = session.step(get_ready, decide)
        self._links = self._link(session) if opening.must_link or tier.links is None else tier.links
        if opening.must_survey:
            survey = take_survey(session, self._root, tier.folder, self._links.hosts)
            attempt.kept = newest.name if (newest := survey.newest_whole()) else None
            session.step(lambda: None, lambda votes: survey.check_may_save(self._number, self._root, attempt.name))
            attempt.has_surveyed = True
        self._name = name_of(self._number, opening.generation)
        self._step = tier.folder.below(self._name)
        self.location = self._step.location
        try:
            # No rank writes before the next step, in which a failure is heard too.
            if self._links.partners.tidies:
                self._in_folder(session, lambda: self._recycle(opening.generation))
        except Exception as error:
            session.fail(error)

    def _link(self, session: Session) -> Links:
        tier = self._tier
        if tier.links is not None and tier.links.channel is not None:
            tier.links.channel.close()
        tier.links, hosts = None, find_hosts(session, tier.folder)
        links = Links(hosts, plan.partners_of(session.rank, hosts), None)

        def make_channel() -> None:
            nonlocal links
            links = links._replace(channel=self._in_folder(session, lambda: self._team.new_channel(session)))

        def connect() -> None:
            tier.links = links
            if (channel := links.channel) is not None:
                self._in_folder(session, lambda: channel.connect(links.partners.peers()))

        if len(hosts) > 1:
            session.run(make_channel)
        elif session.rank == session.leader and not tier.has_told_of_one_host:
            _log.warning("all ranks share %s, so its steps have no second copy.", tier.folder.location)
            tier.has_told_of_one_host = True
        session.run(connect)
        return links

    def _recycle(self, generation: str) -> None:
        """Leaves the folder with the step that is kept, and with the new one's folder."""
        folder = self._tier.folder
        folder.make()
        stale = [name for name in names_in(folder) if name != self._attempt.kept]
        found = [step for step in map(STEP.fullmatch, stale) if step and names_in(folder.below(step[0]), step[2])]
        for old, old_generation in [step.group(0, 2) for step in found[:1]]:
            folder.delete(f"{old}/{MANIFEST}")
            folder.move(f"{old}/{old_generation}", f"{old}/{generation}")
            folder.move(old, self._name)
        for name in stale:
            folder.delete_tree(name)
        folder.make_folder(self._name)
        self._step.make_folder(generation)
        expected = {data_file(generation, rank) for rank in self._links.partners.files_on_host}
        self._step.delete_all(sorted(generations.files_in(self._step, generation) - expected))

    def begin(self, session: Session, head: Head) -> Begun:
        return Begun(self.location, head.generation)

    def _check_root(self) -> None:
        """The durable saves of this attempt may have run ahead, so only the root's other steps count."""
        root, damaged = self._root, retention.damaged_in(self._root)
        for step in series_root.newest_first(root, series_root.step_folders(root)):
            if step.head is not None and place_in(self._attempt.name, step.head.generation) is not None:
                return
            if step.folder not in damaged:
                is_familiar = step.head is not None and generations.is_familiar(step.head.generation)
                return Reached(step.number, is_familiar).check_is_not_above(self._number, root)

    def write(self, session: Session, begun: Begun, write_file: WriteFile) -> FileRecord | None:
        def write_and_copy() -> FileRecord | None:
            if (file := write_file(self._step)) is None:
                self._step.delete(data_file(begun.generation, session.rank))
            if (channel := self._links.channel) is not None:
                size = 0 if file is None else file.size
                plan.swap_files(channel, self._links.partners, self._step, begun.generation, session.rank, size)
            return file

        return self._in_folder(session, write_and_copy)

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        return self._attempt.with_earlier_metrics(self._number, self._keeper.agreed_metrics(votes))

    def commit(self, session: Session, manifest: bytes, ranks_with_files: Sequence[int], stopwatch: Stopwatch) -> None:
        self._manifest, self._stopwatch = manifest, stopwatch

    def finish(self, session: Session) -> None:
        attempt, (_, partners, channel) = self._attempt, self._links

        def publish() -> None:
            text = self._manifest if channel is None else plan.pass_down(channel, partners.tree, self._manifest)
            if partners.tidies:
                publish_manifest(self._step, text)

        def record(votes: object) -> None:
            if not attempt.is_recorded:
                attempt.record_in(self._root)
            self._stopwatch.lap("commit")

        session.step(lambda: self._in_folder(session, publish), record)
        attempt.kept = self._name
