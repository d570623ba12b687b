"""The supplier of a local step. A rank reads what its host has, and is sent the rest from the hosts that have it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from fmesh._binding.calls import Team
from fmesh._checkpoint.local.survey import LocalStep
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._formats.file_names import MANIFEST, data_file
from fmesh._formats.native.source import NativeSource
from fmesh._formats.once.plan import HoldersOnly, Holding, Hosts, host_numbers
from fmesh._formats.once.together import SharedReading
from fmesh._formats.suppliers import SourceSupplier
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._restore.supplier import NotFetched
from fmesh._storage.batch import ReadBatch, find_file, read_range, read_whole
from fmesh._storage.interface import where
from fmesh._storage.local_folder import LocalFolder
from fmesh._storage.posix import Directory
from fmesh._storage.spans import File, Range


class _StepFiles(Directory):
    """A step's files as one rank sees them. Of those on other hosts, it can read only ranges that have been fetched."""

    def __init__(self, own: LocalFolder, location: str, is_here: Callable[[str], bool]) -> None:
        super().__init__(own.path)
        self.location, self._is_here = location, is_here
        self.missing: dict[tuple[str, int, int], None] = {}
        """The ranges that were asked for in vain, each as a name, an offset and a length."""
        self.fetched: dict[tuple[str, int, int], memoryview] = {}
        self.sizes: Mapping[str, int] = {}

    def read(self, name: str, offset: int, buffers: Sequence[memoryview]) -> int:
        if self._is_here(name):
            try:
                return super().read(name, offset, buffers)
            except CheckpointError as error:  # A failing disk must lead to the other copy, just as damage does.
                raise CheckpointDamaged(str(error)) from error
        if (data := self.fetched.get(key := (name, offset, sum(map(len, buffers))))) is None:
            self.missing[key] = None
            raise NotFetched(f"{where(self, name)} lies on another host.")
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]
        return self.sizes[name]


def holdings_of(step: LocalStep, hosts: Hosts) -> dict[int, Holding]:
    """Gives each file to the less busy of the hosts that have it, whose ranks take turns."""
    holdings, files_of = {}, [0] * len(hosts)
    for file, having in step.copies:
        host = min(having, key=lambda each: files_of[each] / len(hosts[each]))
        holdings[file] = Holding(having, hosts[host][files_of[host] % len(hosts[host])])
        files_of[host] += 1
    return holdings


class LocalSupplier(SourceSupplier):
    def __init__(self, team: Team, folder: LocalFolder, hosts: Hosts, step: LocalStep) -> None:
        super().__init__(team, step.manifest.location)
        self._hosts, self._step, self._folder = hosts, step, folder.below(step.name)
        self._host = host_numbers(hosts)[team.peers.rank]
        holdings = {MANIFEST: Holding(step.manifest_hosts, hosts[step.manifest_hosts[0]][0])}
        holdings |= {data_file(step.generation, file): each for file, each in holdings_of(step, hosts).items()}
        is_here = {name: self._host in each.hosts for name, each in holdings.items()}
        self._files = _StepFiles(self._folder, self.location, lambda name: is_here.get(name, True))
        self._reach = HoldersOnly({where(self._files, name): each for name, each in holdings.items()})
        self._files.sizes = {MANIFEST: step.manifest.size}

    def open(self, session: Session) -> None:
        session.set_location(self.location)

    def _manifest(self) -> bytes:
        if self._host in self._step.manifest_hosts:
            return read_whole(self._files, MANIFEST, 2 * self._step.manifest.size)
        return read_range(File(self._files, MANIFEST, self._step.manifest.size), 0, self._step.manifest.size)

    def outline(self) -> NativeSource:
        source = self._source = NativeSource(self._files, self._manifest())
        self._files.sizes = {**self._files.sizes, **source.file_sizes()}
        return source

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Whatever came of a plan that lacked some bytes, it must be made again."""
        try:
            yield
        finally:
            if self._files.missing:
                raise NotFetched("some headers lie on other hosts.")

    def fetch_missing(self, session: Session) -> None:
        files = self._files
        places = {key: memoryview(bytearray(key[2])) for key in files.missing}
        spans = [Range(File(files, key[0], files.sizes[key[0]]), *key[1:], into) for key, into in places.items()]
        files.missing.clear()
        self._reading_for(lambda: ReadBatch(spans, files.limits, lambda index, data: None)).share(session)
        files.fetched |= places

    def _reading_for(self, make_batch: Callable[[], ReadBatch]) -> SharedReading:
        def find_held(file: str) -> File:
            return find_file(self._files, file.removeprefix(where(self._files, "")))

        return SharedReading(self._team, self._hosts, self._reach, make_batch, find_held)

    def without_damaged_copies(self) -> LocalStep:
        """Makes a collective call, in which the ranks of each host verify all its files of the step."""
        step, ranks, session = self._step, self._hosts[self._host], self._team.begin("resume")

        def verify() -> list[tuple[int, int]]:
            source, held = self._source, [file for file, hosts in step.copies if self._host in hosts]
            if not isinstance(source, NativeSource):
                return []
            own = held[ranks.index(session.rank) :: len(ranks)]
            return [(file, self._host) for file in own if any(source.check_file(file, lambda done, total: None))]

        def unite(votes: Sequence[Vote[list[tuple[int, int]]]]) -> LocalStep:
            return step.without({(file, host) for _, bad in votes for file, host in bad})

        return session.carry_out(lambda: session.step(verify, unite))

    def spread_manifest(self) -> None:
        """A save that was killed in its commit may have left the manifest on one host, which could be lost next."""
        has_files = any(self._host in hosts for _, hosts in self._step.copies)
        is_first = self._hosts[self._host][0] == self._team.peers.rank
        if is_first and has_files and self._host not in self._step.manifest_hosts:
            with contextlib.suppress(CheckpointError):
                publish_manifest(self._folder, self._manifest())


def publish_manifest(step: LocalFolder, text: bytes) -> None:
    with step.create(draft := f".{MANIFEST}") as output:
        output.write(text)
    step.move(draft, MANIFEST)
