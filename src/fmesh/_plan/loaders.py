"""Refuses a data loader's state where the data may now be divided otherwise, since samples would repeat or be lost."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from fmesh._core.errors import CheckpointError
from fmesh._core.text import counted, dotted, name_path
from fmesh._objects.loaders import SHARES, LoaderMember, is_loader_state, key_of_shares
from fmesh._objects.other_loaders import is_loader_with_fields
from fmesh._outline.nodes import ContainerNode, Node, Outline, PerRankNode, walk
from fmesh._plan.like import Like, LikeContainer, LikeObject, LikePerRank, by_key, likes_in
from fmesh._plan.mesh_change import mesh_change
from fmesh._plan.optimizer_layouts import value_of
from fmesh._plan.plan import JobRank, Reader, Wanted
from fmesh._tree.traversal import Path


def is_loader(like: Like) -> bool:
    """Whether `like` is a loader of torchdata's, whose state is saved for each rank."""
    return isinstance(like, LikeObject) and any(
        isinstance(member, LoaderMember) and member.is_per_rank for member in like.members
    )


def _is_container_that_loads(like: Like) -> bool:
    return isinstance(like, LikeContainer) and is_loader_with_fields(like.given, (each.given for each in like.children))


def _lies_in(path: Path, prefixes: Iterable[Path]) -> bool:
    return any(path[: len(prefix)] == prefix for prefix in prefixes)


def _refusal(path: Path, problem: str, *, is_certain: bool) -> CheckpointError:
    leave_out = f"pass skip=[{dotted(path)!r}]" if path else "do not restore it"
    by_hand = (
        " If you know that the state fits, or that it is no loader's, then also read it with fmesh.load, and pass "
        "it to load_state_dict."
    )
    return CheckpointError(
        f"a data loader's state {'is' if is_certain else 'may be'} a place in one rank's share of the data, but "
        f"{name_path(path)} {problem}, so samples {'would' if is_certain else 'could'} repeat or be missed. Go on "
        "with the ranks and meshes as they were; bind or adopt meshes before you first save or restore. Or "
        f"{leave_out}, which starts the loader's data from the beginning.{'' if is_certain else by_hand} For a run "
        "that can change its ranks and keep its place, take the samples from fmesh.batches, and keep the loader out "
        "of the tree.",
        path=path,
    )


class LoaderCheck:
    """The checks of one plan. A process that only reads, as in `load`, is never refused."""

    def __init__(self, outline: Outline, reader: Reader) -> None:
        self._outline, self._saved = outline, f"was {outline.words.saved}"
        self._reader = reader if isinstance(reader, JobRank) else None
        self.expected: set[Path] = set()
        """Where the target's objects have the states of loaders."""
        self._restored: list[Path] = []
        """Where the states of loaders are being restored."""
        self._per_rank: list[Path] = []
        """Where a PerRank or the keys say whose each value is, so that the number of savers does not matter."""
        self._per_share: list[Path] = []
        """Where both jobs say into how many shares they divide the data, so that their meshes do not matter."""

    @property
    def has_found_any(self) -> bool:
        return bool(self._restored)

    def check_state(self, node: Node, path: Path) -> None:
        """Checks the state of a loader, if that was stored once for all ranks. `check_meshes` checks it further."""
        is_empty = isinstance(node, ContainerNode) and not node.children
        if self._reader is None or isinstance(node, PerRankNode) or is_empty:
            return
        self._restored.append(path)
        savers, ranks = self._outline.count_savers(), len(self._reader.team)
        if savers == ranks or _lies_in(path, self._per_rank):
            return
        if savers is not None:
            how = f"by {counted(savers, 'rank')} and is wanted for {ranks}"
            raise _refusal(path, f"{self._saved} {how}", is_certain=False)
        if not (isinstance(node, ContainerNode) and SHARES in node.children):
            raise CheckpointError(
                f"a data loader's state is a place in one rank's share of the data, but {self._outline.location} does "
                f"not show how many ranks saved {name_path(path)}. On another number, samples would repeat or be "
                "missed. Leave it out with `skip`. If the ranks are as they were, then read it with fmesh.load, and "
                "pass it to the loader's load_state_dict.",
                path=path,
            )

    def check_container(self, like: Like, node: ContainerNode, path: Path) -> None:
        """Checks any container, in case its keys or its class show that it is a loader's state."""
        if self._reader is None:
            return
        if (key := key_of_shares(node.children)) is not None:
            before, live = value_of(self._outline, node.children[key]), by_key(like).get(key)
            if live is not None and type(live.given) is int and before is not None:
                if before != live.given:
                    how = f"the data in {counted(before, 'share')}, and the loader now divides it into {live.given}"
                    raise _refusal(path, f"{self._saved} with {how}", is_certain=True)
                self._per_share.append(path)
                if key != SHARES:  # The state then has a key for each share.
                    self._per_rank.append(path)
        if is_loader_state(node.children) or _is_container_that_loads(like):
            self.check_state(node, path)

    def note_per_rank(self, like: LikePerRank, node: PerRankNode, path: Path) -> None:
        if like.given.over is not None and node.form.over is not None:
            self._per_share.append(path)

    def check_meshes(self, wanted: Sequence[Wanted]) -> None:
        """As many ranks may divide the data otherwise on other meshes, and a data set does not say how it does."""
        unsure = [path for path in self._restored if not _lies_in(path, self._per_share)]
        if unsure and self._reader is not None and (change := mesh_change(self._outline, self._reader, wanted)):
            raise _refusal(unsure[0], f"{self._saved} on other meshes: {change}", is_certain=False)

    @contextlib.contextmanager
    def dealing(self, like: Like, node: PerRankNode, path: Path) -> Iterator[None]:
        """Gives a loader's ways out if the block cannot deal out a PerRank that holds one. Others would be unsafe."""
        try:
            yield
        except CheckpointError:
            if self._reader is None or not self._holds_loader(like, node, path):
                raise
            saved = f"{self._saved} for {counted(len(node.writers), 'rank')}"
            along = "" if node.form.over is None else f" in a PerRank over {node.form.over}"
            raise _refusal(path, f"{saved}{along}, and this call has other ranks there", is_certain=True) from None
        self._per_rank.append(path)

    def _holds_loader(self, like: Like, node: PerRankNode, path: Path) -> bool:
        members = [member for _, each in likes_in(like) if isinstance(each, LikeObject) for member in each.members]
        if path in self.expected or any(isinstance(each, LoaderMember) or each.loader_paths for each in members):
            return True
        (first,) = self._outline.per_rank_values(node, [0], path)
        return any(isinstance(each, ContainerNode) and is_loader_state(each.children) for _, each in walk(first))
