"""`restore`: every rank plans, the ranks agree, then each reads its own blocks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.claims import ASKED
from fmesh._checkpoint.formats.native.source import Source
from fmesh._checkpoint.formats.opening import open_checkpoint
from fmesh._core.collector import collector_paused
from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path, name_ranks, sentence, some
from fmesh._job.session import Votes
from fmesh._state.build import Builder, Result
from fmesh._state.like import LikeReader, paths_in
from fmesh._state.match import Matcher
from fmesh._state.outline import Marked, Node, Simple, ends, walk
from fmesh._state.placement import Blocks
from fmesh._storage.locations import NoCheckpoint, PathLike
from fmesh._tree.selection import Skips
from fmesh._tree.traversal import Path


def _uncovered(paths: Sequence[Path]) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint holds {some([name_path(path) for path in paths])}, which no rank's `like` covers. "
        f"Add it to `like`, leave it out with skip=[{dotted(paths[0])!r}, ...], or pass partial=True."
    )


def _mask(root: Node, left: Iterable[Node]) -> int:
    """One bit for each of `ends`, set if it lies in `left`."""
    below = {node for top in left for _, node in walk(top)}
    return int("".join(["1" if node in below else "0" for _, node in reversed(ends(root))]), 2) if below else 0


def _saved_paths(source: Source, root: Node, skips: Skips, rank: int, prefix: Path = ()) -> Iterator[Path]:
    """A PerRank or a pickled value is opened only if a skip leads into it."""
    for path, node in walk(root, prefix):
        yield path
        if (node.form is Simple.PICKLE or isinstance(node.form, Marked)) and skips.reach_into(path):
            index = rank % len(node.value) if isinstance(node.form, Marked) else 0
            yield from _saved_paths(source, source.inside(node, index), skips, rank, path)


def _check_skips(votes: Votes) -> None:
    """A misspelt entry would let through what it was meant to keep out."""
    found = {entry for _, plan in votes for entry, is_found in plan["skips"].items() if is_found}
    if unknown := sorted({entry for _, plan in votes for entry in plan["skips"]} - found):
        raise CheckpointError(
            f"skip names {some(unknown)}, which is neither in the checkpoint nor in any rank's `like`. "
            "It takes a list of paths, each a dotted string or a tuple of keys."
        )


class _Restore:
    _result: Result
    blocks: Blocks

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._source: Source | None = None
        self.value: Any = None

    def plan(self, path: object, like: object, skip: object, *, partial: bool, donate: bool) -> dict[str, Any]:
        backend, skips = self._backend, Skips(skip)
        if donate and like is None:
            raise CheckpointError("donate=True reads into the tensors of `like`, but there is no `like`.")
        try:
            source = self._source = open_checkpoint(path)
        except NoCheckpoint as error:
            return {"missing": str(error)}
        wanted = LikeReader(like, backend.rank)
        self.blocks = Blocks(source, backend.rank, backend.device, wanted.homes, donate=donate)
        matcher = Matcher(source, self.blocks, backend.world_size, skips)
        if like is not None:
            self._result = matcher.match(wanted.root, source.root, ())
        elif source.world_size in (None, backend.world_size):
            self._result = matcher.as_saved()
        else:
            raise CheckpointError(
                f"without `like` each rank gets back what it saved, but {source.directory} was saved by "
                f"{source.world_size} and this job has {backend.world_size}. Pass like=... to say how to shard it now."
            )
        if matcher.left_inside and not partial:
            raise _uncovered(matcher.left_inside)
        left = 0 if partial else _mask(source.root, [node for _, node in matcher.left])
        place = {"identity": source.identity, "directory": str(source.directory)}
        paths = itertools.chain(_saved_paths(source, source.root, skips, backend.rank), paths_in(wanted.root))
        found = skips.found_among(paths)
        named = {repr(entry): entry in found for entry in sorted(skips.entries, key=repr)}
        return place | {"left": f"{left:x}", "skips": named, "binds": bool(self.blocks.meshes)}

    def check(self, votes: Votes) -> bool:
        """On rank 0. Returns whether any rank has a mesh to bind."""
        missing = [(ranks, plan["missing"]) for ranks, plan in votes if "missing" in plan]
        if len(missing) == len(votes):
            raise CheckpointError(missing[0][1])
        if missing or self._source is None:
            raise CheckpointError(
                f"the ranks were given different paths, or share no file system. Some found a checkpoint, but on "
                f"{name_ranks(itertools.chain(*(ranks for ranks, _ in missing)))}, {missing[0][1]}"
            )
        if len({plan["identity"] for _, plan in votes}) > 1:
            found = [f"{name_ranks(ranks)} opened {plan['identity']} in {plan['directory']}" for ranks, plan in votes]
            raise CheckpointError(
                "every rank must restore the same checkpoint, but they were given different paths, or share no file "
                f"system, or it was replaced meanwhile. {sentence(some(found, 4, '; '))}."
            )
        _check_skips(votes)
        left = -1
        for _, plan in votes:
            left &= int(plan["left"], 16)
        if left:
            bits = reversed(f"{left:b}")
            raise _uncovered(
                [path for (path, _), bit in zip(ends(self._source.root), bits, strict=False) if bit == "1"]
            )
        return any(plan["binds"] for _, plan in votes)

    def read(self) -> None:
        with self.blocks.donations.filling():
            self.value = self._result.build(Builder(self._backend))

    def close(self) -> None:
        if self._source is not None:
            self._source.close()


@collector_paused()
def restore(
    path: PathLike,
    backend: Backend,
    *,
    like: object = None,
    skip: Iterable[str | Sequence[Any]] = (),
    partial: bool = False,
    donate: bool = False,
) -> Any:
    """Loads and binds a checkpoint, on any mesh. Each rank reads only its own blocks.

    Collective: every rank calls it, and it blocks until all have read. The checkpoint may be fmesh's or torch's
    distributed checkpoint.

    Args:
        like: a tree that says which tensors this rank wants and how they are sharded. Its leaves are DTensors,
            LocalShards, NamedShardings or plain tensors, also on the meta device. A part without tensors means
            whatever was saved there. Without `like`, each rank gets back what it saved.
        skip: paths that are not read, as dotted strings or tuples of keys. Where `like` has one, its own value stays.
        partial: allow saved paths that no rank's `like` covers.
        donate: read into the memory of `like`'s tensors. If reading fails, their contents are undefined.

    Raises:
        CheckpointError: on every rank, if anything fails on any.
    """
    check_backend_argument(backend)
    backend._wait_for_background()
    session, job = backend._session("restore", CheckpointError), _Restore(backend)
    try:
        if session.step(lambda: job.plan(path, like, skip, partial=partial, donate=donate), job.check):
            backend._bind(session, lambda: [(mesh, ASKED) for mesh in job.blocks.meshes])
        session.step(job.read)
    finally:
        job.close()
    return job.value
