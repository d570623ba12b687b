"""`save` and `save_async`: propose, write, commit."""

import collections
import concurrent.futures
import functools
import os
from pathlib import Path
from typing import Any, Literal, TypeAlias

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._checkpoint.formats import json_text
from fmesh._checkpoint.formats.native import document, manifest, writer
from fmesh._checkpoint.formats.native.manifest import FileRecord, Manifest
from fmesh._checkpoint.formats.native.transaction import Transaction
from fmesh._checkpoint.saving.duties import WHOLE_COPY, Share, class_digests
from fmesh._core.collector import collector_paused
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, some
from fmesh._job import background as pending
from fmesh._job.session import Session, Votes
from fmesh._state import union as merge
from fmesh._state.outline import Array, Marked
from fmesh._state.scan import Scanner
from fmesh._storage import locations as paths
from fmesh._storage.locations import PathLike
from fmesh._tensors.memory import Data, host_copy

OnMismatch: TypeAlias = Literal["error", "first"]


class Coordinator:
    """What rank 0 decides at each step. It touches no file."""

    def __init__(self, proposals: Votes, world_size: int) -> None:
        settings = {(message["overwrite"], message["on_mismatch"]) for _, message in proposals}
        if len(settings) > 1:
            raise CheckpointError(
                f"all ranks must pass the same overwrite and on_mismatch, but got {sorted(settings)}."
            )
        trees = [(ranks, document.decode(message["tree"], world_size, proposal=True)) for ranks, message in proposals]
        self._world_size = world_size
        self.union = merge.Union(trees, verified=settings.pop()[1] == "error")

    @staticmethod
    def find_mismatch(reports: Votes) -> list[Any] | None:
        """A class of leaves, and two ranks whose digests of it differ; or one, if others in its mesh lack it."""
        firsts: dict[str, tuple[int, str]] = {}
        counts: collections.Counter[str] = collections.Counter()
        for ranks, report in reports:
            for name, digest in report["digests"].items():
                rank, expected = firsts.setdefault(name, (ranks[0], digest))
                if digest != expected:
                    return [name, rank, ranks[0]]
                counts[name] += len(ranks)
        for name, count in counts.items():
            if name.startswith(WHOLE_COPY) and count < int(name.split()[1]):
                return [name, firsts[name][0], firsts[name][0]]
        return None

    def manifest(self, reports: Votes, generation: str) -> bytes:
        files = {}
        for ranks, report in reports:
            for rank in ranks:  # Ranks with equal reports may hold different paths.
                self.union.fill_values(rank, report["values"])
            if report["file"]:
                files[ranks[0]] = FileRecord(*report["file"])
        return manifest.encode(Manifest(generation, self._world_size, files, self.union.root))


def _snapshot(scan: Scanner) -> None:
    copies: dict[str, Data] = {}
    for _, node in scan.leaves:
        if isinstance(node.form, Marked):
            _snapshot(node.data)
        elif isinstance(node.form, Array):
            if node.name not in copies:
                copies[node.name] = host_copy(node.data)
            node.data = copies[node.name]


class _Save:
    """One rank's save. `read` scans the tree; `run` talks to the other ranks and may run in another thread."""

    _directory: Path
    _scan: Scanner
    _coordinator: Coordinator

    def __init__(self, session: Session, *, overwrite: bool, on_mismatch: str) -> None:
        self._session, self._overwrite, self._on_mismatch = session, overwrite, on_mismatch
        self.directory: Path | None = None
        self._failure: Exception | None = None
        self._transaction: Transaction | None = None
        self._fingerprints: dict[str, dict[str, list[Any]]] = {}

    def read(self, path: object, tree: object, *, snapshot: bool) -> None:
        """A failure is kept for `run`, where the other ranks can hear of it."""
        try:
            self.directory = self._directory = paths.resolve(path)
            if self._on_mismatch not in ("error", "first"):
                raise CheckpointError(f"on_mismatch must be 'error' or 'first', but got {brief(self._on_mismatch)}.")
            if not isinstance(self._overwrite, bool):
                raise TypeError(f"overwrite must be True or False, but got {brief(self._overwrite)}.")
            if self._session.is_simulated:
                raise CheckpointError("save needs every rank's shards, but the fake backend runs only one rank.")
            self._scan = Scanner(tree, self._session.rank, self._session.world_size)
            if snapshot:
                _snapshot(self._scan)
        except Exception as error:
            self._failure = error

    def run(self) -> None:
        try:
            plan = self._session.step(self._propose, self._plan)
            mismatch = self._session.step(functools.partial(self._write, plan), self._commit)
            if mismatch:
                self._explain(*mismatch)
        finally:
            self._end()
            vars(self).pop("_scan", None)  # A traceback must not keep the snapshot alive.

    def _end(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.end()

    def _propose(self) -> dict[str, Any]:
        if self._failure is not None:
            raise self._failure
        return proposal(self._scan, overwrite=self._overwrite, on_mismatch=self._on_mismatch)

    def _plan(self, proposals: Votes) -> dict[str, Any]:
        self._coordinator = Coordinator(proposals, self._session.world_size)
        self._transaction = transaction = Transaction(self._directory)
        transaction.begin(overwrite=self._overwrite)
        place = {"directory": str(self._directory), "generation": transaction.generation}
        return self._coordinator.union.instructions() | place

    def _write(self, plan: dict[str, Any]) -> dict[str, Any]:
        rank, generation = self._session.rank, plan["generation"]
        # The generation's name is new and random, so seeing it proves that this is rank 0's directory.
        if not os.path.isdir(self._directory / generation):
            if str(self._directory) != plan["directory"]:
                raise CheckpointError(
                    f"the ranks were given different paths: {self._directory} here and {plan['directory']} on rank 0. "
                    "Pass one path on all of them."
                )
            raise CheckpointError(
                f"the ranks share no file system: what rank 0 made in {self._directory} is not there for this one. "
                "Save to a directory that every host mounts."
            )
        share = Share(self._scan, plan, rank, verified=self._on_mismatch == "error")
        self._fingerprints = share.fingerprints()
        metadata = {"generation": generation, "rank": str(rank)}
        if (per_rank := share.per_rank_document()) is not None:
            metadata["per_rank"] = json_text.dumps(per_rank)
        record = None
        if share.items or per_rank:
            file = self._directory / paths.data_file(generation, rank)
            try:
                record = writer.write(file, share.items, metadata)
            except OSError as error:
                raise CheckpointError(f"cannot write {file}: {error.strerror}. Nothing was replaced.") from error
        return report(share, record, self._fingerprints)

    def _commit(self, reports: Votes) -> list[Any] | None:
        mismatch = self._coordinator.find_mismatch(reports)
        if mismatch is None and self._transaction is not None:
            text = self._coordinator.manifest(reports, self._transaction.generation)
            self._transaction.commit(text, overwrite=self._overwrite)
        self._end()
        return mismatch

    def _explain(self, name: str, first: int, second: int) -> None:
        """Only now do two ranks send a fingerprint for each leaf, so that the error can name the paths."""

        def compare(votes: Votes) -> None:
            ours, theirs = (next(sent for ranks, sent in votes if rank in ranks) for rank in (first, second))
            odd = [leaf[0] for key, leaf in (ours | theirs).items() if repr(ours.get(key)) != repr(theirs.get(key))]
            if name.startswith(WHOLE_COPY):
                raise CheckpointError(
                    "inside a PerRank, all the ranks in a tensor's mesh must save it with the same path, shape and "
                    f"ties, but those with rank {first} do not for {some(odd or [leaf[0] for leaf in ours.values()])}."
                )
            raise merge.mismatch(first, second, odd)

        self._session.step(lambda: self._fingerprints[name] if self._session.rank in (first, second) else None, compare)


def proposal(scan: Scanner, *, overwrite: bool, on_mismatch: str) -> dict[str, Any]:
    """What a rank tells rank 0 first. It holds no values, so ranks with one tree send one text."""
    return {"overwrite": overwrite, "on_mismatch": on_mismatch, "tree": document.encode(scan.root, with_values=False)}


def report(share: Share, record: FileRecord | None, fingerprints: dict[str, dict[str, list[Any]]]) -> dict[str, Any]:
    """What a rank tells rank 0 after writing."""
    file = record and [record.size, record.header_checksum]
    return {"file": file, "values": share.values, "digests": class_digests(fingerprints)}


def _session(backend: Backend | None, *, background: bool) -> Session:
    if backend is None:
        return Session("save", CheckpointError)
    check_backend_argument(backend)
    if not background:
        backend._wait_for_background()
    return backend._session("save", CheckpointError, background=background)


@collector_paused()
def save(
    path: PathLike,
    tree: object,
    backend: Backend | None = None,
    *,
    overwrite: bool = False,
    on_mismatch: OnMismatch = "error",
) -> None:
    """Writes `tree` as a checkpoint directory, whole or not at all. No tensor is gathered.

    Collective: every rank calls it, and it returns once the checkpoint is on disk. Ranks may pass different
    trees; the checkpoint is their union. Without a backend, this one process saves.

    Args:
        overwrite: replace a checkpoint that is already there. Other files are left alone.
        on_mismatch: what to do where ranks save different things under one path: raise, or with "first" keep
            the lowest rank's.

    Raises:
        CheckpointError: on every rank, if anything fails on any.
    """
    job = _Save(_session(backend, background=False), overwrite=overwrite, on_mismatch=on_mismatch)
    job.read(path, tree, snapshot=False)
    pending.wait_for(job.directory)
    job.run()


@collector_paused()
def save_async(
    path: PathLike,
    tree: object,
    backend: Backend | None = None,
    *,
    overwrite: bool = False,
    on_mismatch: OnMismatch = "error",
) -> concurrent.futures.Future[None]:
    """Like `save`, but returns once `tree` is copied to host memory, without waiting for other ranks.

    Training may then change the tensors and run collectives. Errors arrive through the future, which cannot
    be cancelled. `Backend.close` waits for it, and so do this thread's later calls on the same path.
    """
    job = _Save(_session(backend, background=True), overwrite=overwrite, on_mismatch=on_mismatch)
    job.read(path, tree, snapshot=True)
    return pending.start(pending.local_worker() if backend is None else backend._background(), job.directory, job.run)
