"""Makes a load's plan: walks the saved outline beside `like`, and checks everything before any memory is allocated."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, flat_index, holds, mesh_text, ranks_of
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import values
from fmesh._outline.nodes import (
    ATTRIBUTES,
    ArrayNode,
    ContainerForm,
    ContainerNode,
    Node,
    Outline,
    PerRankNode,
    PickleNode,
    ValueNode,
    describe,
    form_for,
    leaf_nodes,
    walk,
)
from fmesh._plan.containers import in_class_of, not_saved, plain_shell, saved_keys
from fmesh._plan.like import (
    Like,
    LikeAnything,
    LikeContainer,
    LikeInfo,
    LikePerRank,
    LikeSharding,
    LikeTensor,
    Template,
    unusable,
)
from fmesh._plan.placement import Options, Placement, is_split, tie_of
from fmesh._plan.plan import (
    Constant,
    JobRank,
    MeshToBind,
    NewContainer,
    NewPerRank,
    NoRank,
    OneRank,
    Plan,
    Reader,
    Result,
)
from fmesh._restore.donations import check_is_not_gathered, check_not_fsdp_copies
from fmesh._sharding.spec import P
from fmesh._tree.containers import Kind, Shell
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path, leaves_with_path

Placer: TypeAlias = Callable[[ArrayNode, Path], Result]
"""Decides how a saved array comes back."""

ANYTHING = LikeAnything(None)
_NO_SKIPS, _PLAIN = Selection(), Options()


def plan_like(outline: Outline, template: Template, skips: Selection = _NO_SKIPS, options: Options = _PLAIN) -> Plan:
    """The plan for what `like` asks for."""
    matcher = Matcher(outline, template, skips, options)
    return matcher.plan(matcher.match(template.root, outline.root, ()))


def plan_as_saved(outline: Outline, reader: Reader, node: Node, skips: Selection = _NO_SKIPS) -> Plan:
    """The plan for what the reader's rank saved under `node`, or without a rank for what any rank did."""
    matcher = Matcher(outline, Template(ANYTHING, {}, reader), skips, _PLAIN)
    return matcher.plan(matcher.take(node, (), matcher.placement.as_saved, ANYTHING, only_own=True))


def plan_nothing(outline: Outline, template: Template, skips: Selection) -> Plan:
    """The plan that leaves everything to other ranks, and gives back `like`, which is an empty container."""
    matcher = Matcher(outline, template, skips, _PLAIN)
    matcher.leave(outline.root, ())
    return matcher.plan(Constant(copy.copy(template.root.given)))


def plan_with(outline: Outline, stand_in: Callable[[ArrayNode, Path], object]) -> Plan:
    """The plan for all that any rank saved, with no tensor read: each is what `stand_in` makes. Ties hold."""
    matcher = Matcher(outline, Template(ANYTHING, {}, NoRank()), _NO_SKIPS, _PLAIN)
    made: dict[tuple[str, int], Result] = {}

    def place(node: ArrayNode, path: Path) -> Result:
        if not node.form.is_tensor:
            return matcher.placement.as_saved(node, path)
        if (key := (node.name, node.writer)) not in made:
            made[key] = Constant(stand_in(node, path))
        return made[key]

    matcher.each_value = place
    return matcher.plan(matcher.take(outline.root, (), place, ANYTHING))


def saved_paths(outline: Outline, root: Node, skips: Selection, rank: int, prefix: Path = ()) -> Iterator[Path]:
    """The paths that a skip could name. What lies inside a leaf is listed only if a skip leads into it."""
    for path, node in walk(root, prefix):
        yield path
        if isinstance(node, ArrayNode | ContainerNode) or not skips.reaches_into(path) or skips.covers(path):
            continue
        if isinstance(node, PerRankNode):
            (inner,) = outline.per_rank_values(node, [rank % len(node.writers)], path)
        else:
            try:
                inner = outline.unpickled(node) if isinstance(node, PickleNode) else _item_by_item(node)
            except CheckpointError:  # If it is to be read, the plan has said so.
                continue
        if inner is not node:
            yield from saved_paths(outline, inner, skips, rank, path)


def _item_by_item(node: ValueNode) -> Node:
    """A list or a tuple of plain values is saved as one value. This opens it up."""
    value = values.decode(node.encoded)
    if type(value) is not list and type(value) is not tuple:
        return node
    items = {index: ValueNode(item) for index, item in enumerate(node.encoded[1:])}
    return ContainerNode(ContainerForm(type(value).__name__), items)


def misfit(subject: str, like: Like, node: Node, path: Path) -> CheckpointError:
    hint = " Wrap it in fmesh.PerRank." if isinstance(node, PerRankNode) else ""
    hint = " A P has no mesh: write NamedSharding(mesh, P(...))." if isinstance(like.given, P) else hint
    return CheckpointError(
        f"{subject} has a {type(like.given).__name__} at {name_path(path)}, but the checkpoint has "
        f"{describe(node)}.{hint}",
        path=path,
    )


def _like_for_item(like: Like, node: Node) -> Like:
    """For an item that a list has gained. Its other items lend their classes: enums, or one with the same fields."""
    if not isinstance(like, LikeContainer) or like.shell.kind is not Kind.SEQUENCE or not like.children:
        return ANYTHING
    first = like.children[0]
    if isinstance(node, ContainerNode) and node.form.kind in ("namedtuple", "fields"):
        has_fields = isinstance(first, LikeContainer) and first.shell.keys == tuple(node.without_attributes())
        return first if has_fields and type(first.given) is type(like.children[-1].given) else ANYTHING
    is_enum = isinstance(node, ValueNode) and values.is_enum(node.encoded)
    return LikeAnything([child.given for child in like.children]) if is_enum else ANYTHING


def _whole_ones(node: ContainerNode) -> set[Node]:
    """The arrays that were whole beside a sharded one of their shape, and so beside a sharded parameter."""
    arrays = [each for each in leaf_nodes(node) if isinstance(each, ArrayNode)]
    shapes = {each.form.shape for each in arrays if is_split(each)}
    return {each for each in arrays if not is_split(each) and each.form.shape in shapes}


class Matcher:
    def __init__(self, outline: Outline, template: Template, skips: Selection, options: Options) -> None:
        self.outline, self.keeps, self.skips = outline, outline.keeps, skips
        self.reader, self._like_meshes = template.reader, template.meshes
        self.placement = Placement(template, outline, options)
        self.unasked: Placer = self.placement.unasked
        self.each_value: Placer = self.placement.as_saved
        """For the values of a PerRank, where they are all read."""
        self.subject, self._donates = template.subject, options.donate
        self._uncovered: list[tuple[Path, Node]] = []
        self._uncovered_inside: list[Path] = []
        self._dropped: list[Path] = []
        self._awaiting_ties: list[tuple[LikeTensor, ContainerNode, Path, list[Any]]] = []

    def unsaved(self, like: Like, parent: ContainerNode, path: Path, keys: list[Any]) -> Result:
        """An error, unless `like` ties it to a tensor that was saved in a format which has no ties."""
        if self.keeps.ties or not isinstance(like, LikeTensor):
            raise not_saved(self.subject, like, parent, path, keys)
        self._awaiting_ties.append((like, parent, path, keys))
        return self.placement.kept(like)

    def plan(self, result: Result) -> Plan:
        for like, parent, path, keys in self._awaiting_ties:
            if tie_of(like) not in self.placement.tied_results:
                raise not_saved(self.subject, like, parent, path, keys)
        self.placement.scales.check(self.placement.wanted, self.skips)
        plan = Plan(
            subject=self.subject,
            wanted=self.placement.wanted,
            result=result,
            ties=self.placement.tied_results,
            donations=self.placement.donations,
            equality_checks=self.placement.equality_checks,
            meshes=list(self.placement.meshes),
            uncovered=[node for _, node in self._uncovered],
            uncovered_inside=self._uncovered_inside,
            dropped=self._dropped,
        )
        check_not_fsdp_copies(plan)
        return plan

    def tensor(self, like: LikeTensor, node: ArrayNode, path: Path) -> Result:
        if self._donates:
            check_is_not_gathered(like.given, path)
        return self.placement.as_tensor(like, node, path)

    def like_for_gained(self, container: Like, node: Node) -> Like:
        """What lends its classes to a saved item that `container` lacks."""
        return _like_for_item(container, node)

    def match(self, like: Like, node: Node, path: Path) -> Result:
        """Each rule is one line here. What no rule covers is an error."""
        if type(like) is LikeTensor and type(node) is ArrayNode and node.form.is_tensor:
            return self.tensor(like, node, path)
        match like, node:
            case _, PickleNode():
                return self.match_inside(like, self.outline.unpickled(node), path)
            case LikeTensor(), ContainerNode():
                return self.take(
                    node, path, functools.partial(self.placement.beside, like, _whole_ones(node)), ANYTHING
                )
            case LikeInfo(), ArrayNode():
                return self.placement.as_info(like, node, path)
            case LikeSharding(), ArrayNode() if node.form.is_tensor:
                return self.placement.on_sharding(like.given, node, path)
            case LikeSharding(), ValueNode():
                return self._value(node, path, None)
            case LikePerRank(), PerRankNode():
                return self.per_rank(node, path, like.given.over, functools.partial(self.match_inside, like.inner))
            case LikeContainer(is_explicit=True), ContainerNode():
                return self._match_container(like, node, path)
            case LikeContainer(is_explicit=False) | LikeAnything(), _:
                return self.take(node, path, self.unasked, like)
        raise misfit(self.subject, like, node, path)

    def _match_container(self, like: LikeContainer, node: ContainerNode, path: Path) -> Result:
        saved, keys = node.children, saved_keys(like.shell, node, self.keeps)
        children, found, has_skips = [], 0, bool(self.skips)
        for key, child in zip(keys, like.children, strict=True):
            inner, place = saved.get(key), path + (key,)
            found += inner is not None
            if has_skips and (place in self.skips or (inner is None and self.all_skipped(child, place))):
                children.append(self.placement.kept(child))
            elif inner is not None:
                children.append(self.match(child, inner, place))
            elif self.cannot_be_saved(child):
                children.append(Constant(child.given))
            else:
                children.append(self.unsaved(child, node, place, keys))
        attributes = saved.get(ATTRIBUTES)
        if found + (attributes is not None) < len(saved):
            covered = set(keys)
            for key, inner in node.without_attributes().items():
                if key not in covered:
                    self.leave(inner, path + (key,))
        if attributes is None or like.shell.attributes is None:
            return NewContainer(like.shell, children)
        taken = self.take(attributes, path + (ATTRIBUTES,), self.unasked, ANYTHING)
        return NewContainer(like.shell, children, taken)

    def match_inside(self, like: Like, inner: Node, path: Path) -> Result:
        return self.as_own(functools.partial(self.match, like), inner, path)

    def as_own(self, match: Callable[[Node, Path], Result], inner: Node, path: Path) -> Result:
        """For a PerRank's value or a pickle, which no other rank can cover."""
        before = len(self._uncovered)
        self.placement.scales.add_tree(inner, path)
        result = match(inner, path)
        self._uncovered_inside += [left for left, _ in self._uncovered[before:]]
        del self._uncovered[before:]
        return result

    def cannot_be_saved(self, like: Like) -> bool:
        return not self.keeps.empty_containers and not leaves_with_path(like.given)

    def all_skipped(self, like: Like, path: Path) -> bool:
        if path in self.skips or not isinstance(like, LikeContainer):
            return path in self.skips
        pairs = zip(like.shell.keys, like.children, strict=True)
        return bool(like.children) and all(self.all_skipped(child, path + (key,)) for key, child in pairs)

    def leave(self, node: Node, path: Path) -> None:
        """Notes a saved subtree that `like` does not have, less what is skipped."""
        if path in self.skips:
            return
        if self.skips and isinstance(node, ContainerNode) and node.children:
            for key, child in node.without_attributes().items():
                self.leave(child, path + (key,))
        else:
            self._uncovered.append((path, node))

    def take(self, node: Node, path: Path, place: Placer, like: Like, *, only_own: bool = False) -> Result:
        """Whatever was saved, or with `only_own` what the reader's rank saved. `like` only lends its classes."""
        if isinstance(node, PickleNode):
            return self.take(self.outline.unpickled(node), path, place, like)
        if isinstance(like.given, P) and any(isinstance(leaf, ArrayNode) for leaf in leaf_nodes(node)):
            raise misfit(self.subject, like, node, path)
        if isinstance(node, ArrayNode):
            return place(node, path)
        if isinstance(node, PerRankNode):
            return self._take_per_rank(node, path, place, like, only_own=only_own)
        if isinstance(node, ContainerNode):
            return self._take_container(node, path, place, like, only_own=only_own)
        if self.skips and self.skips.reaches_into(path) and (items := _item_by_item(node)) is not node:
            return self.take(items, path, place, like)
        return self._value(node, path, like.given)

    def _take_container(self, node: ContainerNode, path: Path, place: Placer, like: Like, *, only_own: bool) -> Result:
        reader, has_skips = self.reader, bool(self.skips)
        saved = node.children_for(reader.rank) if only_own and not isinstance(reader, NoRank) else node.children
        likes: dict[Any, Like] = {}
        if isinstance(like, LikeContainer):
            likes = dict(zip(saved_keys(like.shell, node, self.keeps), like.children, strict=True))
        results: dict[Any, Result] = {}
        for key, child in saved.items():
            if not (has_skips and path + (key,) in self.skips):
                lender = likes[key] if key in likes else self.like_for_gained(like, child)
                results[key] = self.take(child, path + (key,), place, lender, only_own=only_own)
            elif key in likes or not node.form.is_mapping:
                results[key] = Constant(likes.get(key, ANYTHING).given)
        for key, child_like in likes.items():
            if key in saved:
                continue
            if has_skips and self.all_skipped(child_like, path + (key,)):
                results[key] = Constant(child_like.given)
            elif node.form.is_mapping and not self.cannot_be_saved(child_like):
                self._dropped.append(path + (key,))
        attributes = results.pop(ATTRIBUTES, None)
        if isinstance(like, LikeContainer):
            return in_class_of(like.shell, node, self.keeps, results, attributes, path)
        return NewContainer(plain_shell(node.form, results), list(results.values()), attributes)

    def _take_per_rank(self, node: PerRankNode, path: Path, place: Placer, like: Like, *, only_own: bool) -> Result:
        reader = self.reader
        over = None if isinstance(reader, NoRank) else form_for(reader.rank, node.form, node.other_forms).over
        if isinstance(reader, JobRank) and not only_own:
            check_mesh_stands(over, self._like_meshes, reader, self.outline.savers, self.subject, path)
        return self.per_rank(node, path, over, lambda inner, at: self.take(inner, at, place, like))

    def per_rank(
        self, node: PerRankNode, path: Path, over: Mesh[Any] | None, take: Callable[[Node, Path], Result]
    ) -> Result:
        if isinstance(self.reader, NoRank):
            inners = self.outline.per_rank_values(node, range(len(node.writers)), path)
            each = [self.take(inner, path, self.each_value, ANYTHING) for inner in inners]
            return NewContainer(Shell(tuple, Kind.SEQUENCE, ()), each)
        index = value_index(node, over, self.reader, self.outline.savers, path)
        return NewPerRank(take(self.outline.per_rank_values(node, [index], path)[0], path), over)

    def _value(self, node: ValueNode, path: Path, like: object) -> Result:
        try:
            value = values.decode(node.encoded, like)
        except ValueError as error:
            raise unusable(self.subject, path, error) from None
        if not isinstance(value, values.ToBind):
            return Constant(value)
        if isinstance(self.reader, JobRank) and ranks_of(value.mesh).highest >= self.reader.world_size:
            raise CheckpointError(
                f"{name_path(path)} is a mesh bound to {mesh_text(value.mesh)}, which does not fit in a world of "
                f"{self.reader.world_size}. Leave it out with skip=[{dotted(path)!r}]; fmesh.load gives it unbound.",
                path=path,
            )
        self.placement.meshes[value.mesh] = None
        return MeshToBind(value.mesh)


def _refusal(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} {problem}. To deal the values out yourself, pass skip=[{dotted(path)!r}] and read them "
        "all with fmesh.load.",
        path=path,
    )


def check_mesh_stands(
    over: Mesh[Any] | None,
    like_meshes: Collection[Mesh[Any]],
    reader: JobRank,
    savers: RankOrder,
    subject: str,
    path: Path,
) -> None:
    """Where `like` names no mesh for a PerRank, the saved one stands if nothing suggests that the job has changed."""
    if over is not None and like_meshes:
        axes = {axis for mesh in like_meshes for axis in axes_of(mesh)}
        if axes.issuperset(axes_of(over)):
            return
    elif reader.team == savers or (over is None and len(reader.team) == len(savers)):
        return
    along = f"a world of {len(savers)}" if over is None else f"mesh {mesh_text(over)}"
    raise _refusal(
        path,
        f"is a PerRank over {along}, which {subject} does not use. Name its mesh there with PerRank(None, over=mesh)",
    )


def value_index(
    node: PerRankNode, over: Mesh[Any] | None, reader: OneRank | JobRank, savers: RankOrder, path: Path
) -> int:
    """`over` is the mesh that the values are dealt along now."""
    rank, saved = reader.rank, len(node.writers)
    team = reader.team if isinstance(reader, JobRank) else savers
    if over is not None:
        count, index = over.size, flat_index(over, rank) if holds(over, rank) else None
    elif node.form.over is None and len(team) == len(savers):
        place = team.position(rank)
        count, index = saved, None if place is None else node.writers.position(savers[place])
    else:
        place = team.position(rank)
        count = len(team) if isinstance(reader, JobRank) else saved
        index = place if place is not None and place < saved else None
    if count != saved:
        along = "" if over is None else f", along {mesh_text(over)}"
        raise _refusal(path, f"holds one value for each of {saved} ranks, but is wanted for {count}{along}")
    if index is None:
        raise _refusal(path, f"holds no value for rank {rank}")
    return index
