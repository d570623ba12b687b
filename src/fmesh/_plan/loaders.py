"""Refuses a data loader's state where the data is now divided otherwise, since samples would repeat or be missed."""

import contextlib
from collections.abc import Iterator

from fmesh._core.errors import CheckpointError
from fmesh._core.text import counted, dotted, name_path
from fmesh._objects.loaders import SHARES, LoaderMember, is_keyed_by_share, is_loader_state
from fmesh._outline.nodes import ContainerNode, Node, Outline, PerRankNode, walk
from fmesh._plan.like import Like, LikeObject, by_key, likes_in
from fmesh._plan.optimizer_layouts import value_of
from fmesh._plan.plan import JobRank, Reader
from fmesh._tree.traversal import Path


def is_loader(like: Like) -> bool:
    """Whether `like` is a loader whose state counts per rank."""
    return isinstance(like, LikeObject) and any(
        isinstance(member, LoaderMember) and member.is_per_rank for member in like.members
    )


def _refusal(path: Path, problem: str) -> CheckpointError:
    leave_out = f"pass skip=[{dotted(path)!r}]" if path else "do not restore it"
    return CheckpointError(
        f"a data loader's state is a place in one rank's share of the data, but {name_path(path)} {problem}, so "
        f"samples would repeat or be missed. Go on with the ranks as they were. Or {leave_out}, which starts the "
        "loader's data from the beginning. For a run that can change its ranks and keep its place, take the samples "
        "from fmesh.batches, and keep the loader out of the tree.",
        path=path,
    )


class LoaderCheck:
    """The checks of one plan. A process that only reads, as in `load`, is never refused."""

    def __init__(self, outline: Outline, reader: Reader) -> None:
        self._outline = outline
        self._ranks = len(reader.team) if isinstance(reader, JobRank) else None
        is_same = outline.keeps.ranks and self._ranks == len(outline.savers)
        self._may_have_other_ranks = self._ranks is not None and not is_same

    def check_ranks(self, node: Node, path: Path) -> None:
        """Checks a loader's state that was stored once for all ranks."""
        if not self._may_have_other_ranks or (savers := self._outline.count_savers()) == self._ranks:
            return
        if savers is not None:
            how = f"by {counted(savers, 'rank')} and is wanted for {self._ranks}"
            raise _refusal(path, f"was {self._outline.words.saved} {how}")
        if not (isinstance(node, ContainerNode) and SHARES in node.children):
            raise CheckpointError(
                f"a data loader's state is a place in one rank's share of the data, but {self._outline.location} does "
                f"not show how many ranks saved {name_path(path)}. On another number, samples would repeat or be "
                "missed. Leave it out with `skip`. If the ranks are as they were, then read it with fmesh.load, and "
                "pass it to the loader's load_state_dict.",
                path=path,
            )

    def check_container(self, like: Like, node: ContainerNode, path: Path, *, is_inner: bool) -> None:
        """Checks any container, in case it is a loader's state. `is_inner` says that it is one rank's own."""
        saved = node.children
        if self._ranks is not None and (SHARES in saved or is_keyed_by_share(saved)):
            key = SHARES if SHARES in saved else "world_size"
            before, live = value_of(self._outline, saved[key]), by_key(like).get(key)
            if live is not None and type(live.given) is int and before not in (None, live.given):
                how = f"with the data in {counted(before, 'share')}, and the loader now divides it into {live.given}"
                raise _refusal(path, f"was {self._outline.words.saved} {how}")
        if self._may_have_other_ranks and not is_inner and is_loader_state(saved):
            self.check_ranks(node, path)

    @contextlib.contextmanager
    def dealing(self, like: Like, node: PerRankNode, path: Path) -> Iterator[None]:
        """Gives a loader's ways out if the block cannot deal out a PerRank that holds one. Others would be unsafe."""
        try:
            yield
        except CheckpointError:
            if self._ranks is None or not self._holds_loader(like, node, path):
                raise
            saved = f"was {self._outline.words.saved} for {counted(len(node.writers), 'rank')}"
            over = "" if node.form.over is None else f" in a PerRank over {node.form.over}"
            raise _refusal(path, f"{saved}{over}, and this call has other ranks there") from None

    def _holds_loader(self, like: Like, node: PerRankNode, path: Path) -> bool:
        objects = [each for _, each in likes_in(like) if isinstance(each, LikeObject)]
        if any(isinstance(member, LoaderMember) for each in objects for member in each.members):
            return True
        (first,) = self._outline.per_rank_values(node, [0], path)
        return any(isinstance(each, ContainerNode) and is_loader_state(each.children) for _, each in walk(first))
