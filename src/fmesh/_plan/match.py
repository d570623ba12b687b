"""Makes a plan: walks an outline beside a template, and checks everything before any memory is allocated."""

import copy
import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from torch.distributed.device_mesh import DeviceMesh
from torch.optim.lr_scheduler import LRScheduler

from fmesh._binding.bound import BoundMesh
from fmesh._core.errors import CheckpointError
from fmesh._core.text import did_you_mean, dotted, name_path, name_ranks, some
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, flat_index, holds, mesh_text, ranks_of
from fmesh._objects.generators import GeneratorMember
from fmesh._objects.members import Member, with_names
from fmesh._objects.optimizers import OTHER, OptimizerMember
from fmesh._objects.zero import ZeroMember
from fmesh._outline import values
from fmesh._outline.nodes import (
    ALL_RANKS,
    ATTRIBUTES,
    DICT,
    ArrayNode,
    ContainerForm,
    ContainerNode,
    Node,
    Outline,
    PerRankNode,
    PickleNode,
    ValueNode,
    Words,
    describe,
    form_for,
    leaf_nodes,
    savers_text,
    walk,
    with_article,
)
from fmesh._plan.containers import ClassFinder, in_class_of, may_be_dropped, not_saved, plain_shell, saved_keys
from fmesh._plan.generators import fits_generator
from fmesh._plan.like import (
    ANYTHING,
    AsNothing,
    AsSaved,
    AsStandIns,
    Like,
    LikeAnything,
    LikeContainer,
    LikeInfo,
    LikeObject,
    LikePerRank,
    LikeSharding,
    LikeTensor,
    Template,
    by_key,
    is_mapping,
    likes_in,
    only_keys,
    tie_of,
    unusable,
)
from fmesh._plan.loaders import LoaderCheck, is_loader
from fmesh._plan.optimizer_layouts import children_of
from fmesh._plan.optimizers import OptimizerPairing, SavedParameters, place_state
from fmesh._plan.placement import Place, Placement, check_is_not_gathered, is_split, kept
from fmesh._plan.plan import (
    Constant,
    FillOptions,
    JobRank,
    MeshToBind,
    NewContainer,
    NewPerRank,
    NewStates,
    NoRank,
    OneRank,
    Plan,
    Result,
)
from fmesh._plan.shares import mapped_children, saved_shares
from fmesh._sharding.spec import P
from fmesh._tensors.views import ShardReader
from fmesh._tree.containers import Kind, Shell
from fmesh._tree.selection import Selection, Written
from fmesh._tree.traversal import Path

Placer: TypeAlias = Callable[[ArrayNode, Path], Result]
"""Decides how a saved array comes back."""


class Fit(enum.Enum):
    """How closely what was saved must follow a part of the template."""

    EXACT = enum.auto()
    """The part belongs to `like` or to the target itself, and all that it names must have been saved so."""
    LOOSE = enum.auto()
    """The part is an object's state. It gets what was saved and only offers memory, though weights must fit."""
    CLASSES = enum.auto()
    """The part only lends its classes to what was saved."""


class Scope(NamedTuple):
    """The rules that hold from some node downwards."""

    fit: Fit
    placer: Placer | None = None
    """Places the arrays that no live tensor takes. With it, this rank also takes the keys that it lacks."""
    is_inner: bool = False
    """Whether the node lies in a PerRank's value or in a pickle, which no other rank can cover."""
    only_own: bool = False
    """Whether to take only the keys that the reader's rank saved."""
    may_be_owned: bool = False
    """Whether it is the state of a parameter that several ranks hold whole, so that one may keep it for them all."""


def make_plan(outline: Outline, template: Template, options: FillOptions) -> Plan:
    return _Matcher(outline, template, options).plan()


def uncovered_error(template: Template, words: Words, paths: list[Path]) -> CheckpointError:
    return CheckpointError(
        f"{words.source} holds {some([name_path(path) for path in paths])}, which no rank's "
        f"{template.subject.removeprefix('the ')} covers. Add it to {template.subject}. Only if the rest is right "
        f"without it, leave it out with skip=[{dotted(paths[0])!r}, ...], or pass partial=True.",
        path=paths[0],
    )


class _Matcher:
    def __init__(self, outline: Outline, template: Template, options: FillOptions) -> None:
        self._outline, self._words, self._template, self._options = outline, outline.words, template, options
        self._reader, self._subject, self._skips = template.reader, template.subject, options.skips
        self._placement, self._classes = Placement(template, outline, options), ClassFinder(outline.words)
        self._optimizers = OptimizerPairing(outline, template, options.skips)
        self._saved_parameters = SavedParameters(outline.root)
        self._loaders = LoaderCheck(outline, template.reader)
        self._uncovered: list[Node] = []
        self._uncovered_inner: list[Path] = []
        self._claimed: list[Node] = []
        self._declined: list[Node] = []
        self._awaiting_ties: list[tuple[LikeTensor, ContainerNode, Path, list[Any]]] = []
        self._renamed: list[tuple[Node, Path]] = []
        """The objects' saved states, with the names by which they were matched."""
        self._first_states: dict[int, tuple[Result, Path]] = {}
        """What each object gets where it first occurs, by its id."""

    def plan(self) -> Plan:
        self._check_reader()
        result, placement = self._root(), self._placement
        for like, parent, path, keys in self._awaiting_ties:
            if tie_of(like) not in placement.tied_results:
                raise not_saved(self._template, self._words, like, parent, path, keys)
        placement.scales.check(placement.wanted, self._skips)
        self._optimizers.check_schedulers()
        self._loaders.check_meshes(placement.wanted)
        if self._uncovered_inner:
            raise uncovered_error(self._template, self._words, self._uncovered_inner)
        return Plan(
            wanted=placement.wanted,
            result=result,
            ties=placement.tied_results,
            donors=placement.donors,
            saved_apart=placement.saved_apart,
            meshes=list(placement.meshes),
            found_skips=self._found_skips(),
            uncovered=self._uncovered,
            claimed=self._claimed,
            declined=self._declined,
            has_loader=self._loaders.has_found_any,
        )

    def _check_reader(self) -> None:
        """A rank can get back what it saved only if it is one of those that saved."""
        reader, outline, savers = self._reader, self._outline, self._outline.savers
        needs_own = isinstance(self._template.root, AsSaved) and outline.keeps.ranks
        if isinstance(reader, OneRank) and (reader.rank < 0 or (needs_own and reader.rank not in savers)):
            saved_by = f", saved by {savers_text(savers)}" if outline.keeps.ranks else ""
            raise CheckpointError(f"there is no rank {reader.rank} in {outline.location}{saved_by}.")
        if isinstance(reader, JobRank) and needs_own and savers != reader.team:
            now = f"this job has {reader.world_size}"
            if len(reader.team) < reader.world_size:
                now = f"this call is by {name_ranks(reader.team.expand())}"
            raise CheckpointError(
                f"without `like` each rank gets back what it saved, but {outline.location} was saved by "
                f"{savers_text(savers).removesuffix(' ranks')} and {now}. Pass like=... to say how to shard it now."
            )

    def _root(self) -> Result:
        root, node, placement = self._template.root, self._outline.root, self._placement
        if isinstance(root, AsSaved):
            return self._match(
                ANYTHING, root.subtree or node, (), Scope(Fit.CLASSES, placement.as_saved, only_own=True)
            )
        if isinstance(root, AsNothing):
            if not isinstance(node, ContainerNode) or node.without_attributes():
                self._leave(node, (), Scope(Fit.EXACT))
            return Constant(copy.copy(root.given))
        if not isinstance(root, AsStandIns):
            return self._match(root, node, (), Scope(Fit.EXACT))
        made: dict[tuple[str, int], Result] = {}

        def stand_in(array: ArrayNode, path: Path) -> Result:
            if array.form.is_tensor and (array.name, array.writer) not in made:
                made[array.name, array.writer] = Constant(root.make(array, path))
            return made[array.name, array.writer] if array.form.is_tensor else placement.as_saved(array, path)

        return self._match(ANYTHING, node, (), Scope(Fit.CLASSES, stand_in))

    def _found_skips(self) -> set[Written]:
        skips, found = self._skips, set[Written]()
        rank = 0 if isinstance(self._reader, NoRank) else self._reader.rank
        paths = itertools.chain(
            (path for path, _ in self._template.likes()),
            (path for node, prefix in self._renamed for path, _ in walk(node, prefix)),
            _saved_paths(self._outline, self._outline.root, skips, rank),
        )
        for path in paths if skips else ():
            found |= skips.matching(path)
            if len(found) == len(skips.entries):
                break
        return found

    def _match(self, like: Like, node: Node, path: Path, scope: Scope) -> Result:
        """Each rule is one case here. Where the template insists on what no rule covers, that is an error."""
        if self._loaders.expected and path in self._loaders.expected:
            self._loaders.check_state(node, path)
        if isinstance(node, PickleNode):
            return self._inner(like, self._outline.unpickled(node), path, scope)
        if scope.fit is Fit.CLASSES:
            return self._as_saved(like, node, path, scope)
        is_exact = scope.fit is Fit.EXACT
        match like, node:
            case LikeTensor(), ArrayNode() if node.form.is_tensor:
                return self._tensor(like, node, path, scope)
            case LikeContainer(), ContainerNode():
                return self._container(like, node, path, scope)
            case LikeObject(), _:
                return self._object(like, node, path, Scope(Fit.LOOSE, is_inner=scope.is_inner))
            case LikePerRank(), PerRankNode():
                self._loaders.note_per_rank(like, node, path)
                return self._per_rank(like.inner, like.given.over, node, path, scope)
            case LikeInfo(), ArrayNode() if is_exact:
                return self._placement.as_info(like, node, path)
            case LikeSharding(), ArrayNode() if is_exact and node.form.is_tensor:
                return self._placement.on_sharding(like.given, node, path)
            case LikeSharding(), ValueNode() if is_exact:
                return self._value(ANYTHING, node, path)
        if _insists(like) if is_exact else _is_required(like):
            raise self._misfit(like, node, path)
        return self._as_saved(like, node, path, scope._replace(fit=Fit.CLASSES, may_be_owned=False))

    def _misfit(self, like: Like, node: Node, path: Path) -> CheckpointError:
        hint = " Wrap it in fmesh.PerRank." if isinstance(node, PerRankNode) else ""
        hint = " A P has no mesh: write NamedSharding(mesh, P(...))." if isinstance(like.given, P) else hint
        return CheckpointError(
            f"{self._subject} has {with_article(type(like.given).__name__)} at {name_path(path)}, but "
            f"{self._words.source} has {describe(node)}.{hint}",
            path=path,
        )

    def _as_saved(
        self, like: Like, node: ArrayNode | ValueNode | PerRankNode | ContainerNode, path: Path, scope: Scope
    ) -> Result:
        """Takes whatever was saved. `like` only lends its classes."""
        if isinstance(like.given, P) and any(isinstance(leaf, ArrayNode) for leaf in leaf_nodes(node)):
            raise self._misfit(like, node, path)
        if isinstance(node, ValueNode) and self._skips and self._skips.reaches_into(path):
            node = _item_by_item(node)
        if isinstance(node, ValueNode):
            return self._with_classes(like, node, self._value(like, node, path), path)
        if isinstance(node, ArrayNode):
            return (scope.placer or self._placement.unasked)(node, path)
        if isinstance(node, ContainerNode):
            return self._container(like, node, path, scope)
        reader = self._reader
        over = None if isinstance(reader, NoRank) else form_for(reader.rank, node.form, node.other_forms).over
        if isinstance(reader, JobRank) and not scope.only_own:
            with self._loaders.dealing(like, node, path):
                _check_mesh_stands(over, self._template, reader, self._outline, path)
        return self._per_rank(like, over, node, path, scope)

    def _with_classes(self, like: Like, node: Node, result: Result, path: Path) -> Result:
        """A new tree may have plain values where `like` lends no class. A target must get back its very classes."""
        return self._classes.checked(like, node, result, path) if self._template.is_target else result

    def _value(self, like: Like, node: ValueNode, path: Path) -> Result:
        try:
            value = values.decode(node.encoded, like.given)
        except ValueError as error:
            raise unusable(self._subject, path, error) from None
        mesh, given, reader = value.mesh if isinstance(value, values.ToBind) else value, like.given, self._reader
        is_live = isinstance(given, BoundMesh | DeviceMesh)
        if not isinstance(mesh, Mesh) or isinstance(given, Mesh) or (mesh is value and not is_live):
            return Constant(mesh)
        if is_live and not (isinstance(reader, JobRank) and reader.has_backend):
            if mesh == _mesh_of(given):
                return Constant(given)
            cause = f"mesh {mesh_text(mesh)} was {self._words.saved} there, and it takes a Backend to bind that"
            raise unusable(self._subject, path, ValueError(f"{cause}. Put None there to get it unbound"))
        if isinstance(reader, JobRank) and ranks_of(mesh).highest >= reader.world_size:
            raise CheckpointError(
                f"{name_path(path)} is a mesh bound to {mesh_text(mesh)}, which does not fit in a world of "
                f"{reader.world_size}. Leave it out with skip=[{dotted(path)!r}], or put a Mesh there to get it "
                "unbound.",
                path=path,
            )
        self._placement.meshes[mesh] = None
        return MeshToBind(mesh, as_device_mesh=isinstance(given, DeviceMesh))

    def _tensor(self, like: LikeTensor, node: ArrayNode, path: Path, scope: Scope) -> Result:
        placement = self._placement
        if scope.fit is Fit.EXACT:
            if self._options.donate:  # In an object's state a copy does no harm, since the object is handed the result.
                check_is_not_gathered(like.given, path)
            return placement.as_tensor(like, node, path)
        if like.is_strict:
            may_donate = like.offers_memory or self._template.strict_ties[tie_of(like)]
            return placement.as_tensor(like, node, path, may_donate=may_donate)
        # Memory that a strict tensor shares has values of its own to get.
        if tie_of(like) not in self._template.strict_ties and placement.fits(like, node, path):
            return placement.as_tensor(like, node, path, may_donate=like.offers_memory)
        if scope.placer is not None:
            return scope.placer(node, path)
        place = placement.place_of(like)
        if place.sharding is not None and len(node.form.shape) == len(like.shape):
            return placement.at(place, node, path)
        if is_split(node) and node.form.shape != like.shape:
            return placement.unasked(node, path)
        return placement.at(Place(None, place.device), node, path)

    def _per_rank(self, like: Like, over: Mesh[Any] | None, node: PerRankNode, path: Path, scope: Scope) -> Result:
        """`like` is for the value. A reader without a rank gets all the values, which may differ in their tensors."""
        if isinstance(self._reader, NoRank):
            inners = self._outline.per_rank_values(node, range(len(node.writers)), path)
            each = [self._inner(only_keys(like), inner, path, scope) for inner in inners]
            return NewContainer(Shell(tuple, Kind.SEQUENCE, ()), each)
        with self._loaders.dealing(like, node, path):
            index = _value_index(node, over, self._reader, self._outline, path)
        return NewPerRank(self._inner(like, self._outline.per_rank_values(node, [index], path)[0], path, scope), over)

    def _inner(self, like: Like, root: Node, path: Path, scope: Scope) -> Result:
        """Matches the outline of a PerRank's value or of a pickle."""
        self._placement.scales.add_tree(root, path)
        return self._match(like, root, path, scope._replace(is_inner=True, only_own=False))

    def _container(self, like: Like, node: ContainerNode, path: Path, scope: Scope) -> Result:
        self._loaders.check_container(like, node, path)
        likes: dict[Any, Like] = {}
        if isinstance(like, LikeContainer):
            node = with_names(node, like.shell.keys) if scope.fit is Fit.LOOSE else node
            likes = dict(zip(saved_keys(like.shell, node, self._outline.keeps), like.children, strict=True))
            if len(likes) < len(like.children):
                raise unusable(self._subject, path, ValueError("two of its keys stand for the same one"))
        reader, skips, has_skips = self._reader, self._skips, bool(self._skips)
        saved = node.children_for(reader.rank) if scope.only_own and not isinstance(reader, NoRank) else node.children
        is_closed = isinstance(like, LikeContainer) and like.is_closed and scope.fit is not Fit.CLASSES
        is_exact = is_closed and scope.fit is Fit.EXACT
        results: dict[Any, Result] = {}
        for key in {**likes, **saved} if is_exact else {**saved, **likes}:
            child, own, child_path = saved.get(key), likes.get(key), path + (key,)
            if child is None:
                if self._stays(like, likes, node, child_path, scope):
                    results[key] = kept(likes[key])
            elif has_skips and child_path in skips:
                if own is not None or not (node.form.is_mapping or is_exact):
                    results[key] = kept(own or ANYTHING)
            elif scope.may_be_owned and self._declines(node, child, is_live=own is not None):
                continue
            elif own is not None:
                results[key] = self._match(own, child, child_path, scope)
            elif key is ATTRIBUTES:
                if not (is_exact and isinstance(like, LikeContainer) and like.shell.attributes is None):
                    results[key] = self._gained(like, child, child_path, scope)
            elif is_exact or (node.form.is_mapping and (is_closed or self._is_anothers(like, node, child, scope))):
                self._leave(child, child_path, scope)
            else:
                results[key] = self._gained(like, child, child_path, scope)
        if is_exact and isinstance(like, LikeContainer):
            return NewContainer(like.shell, [results[key] for key in likes], results.get(ATTRIBUTES))
        result = in_class_of(like, node, self._outline, results, path, is_exact=scope.fit is Fit.EXACT)
        return self._with_classes(like, node, result, path)

    def _stays(self, like: Like, likes: dict[Any, Like], node: ContainerNode, path: Path, scope: Scope) -> bool:
        """Returns whether the template's item at `path`, which was not saved, stays. Raises if it had to be saved."""
        own = likes[path[-1]]
        if self._skips and self._is_all_skipped(own, path):
            return True
        if scope.fit is Fit.CLASSES or not isinstance(like, LikeContainer):
            return False
        if scope.fit is Fit.EXACT and not (like.is_closed or (is_mapping(like.shell) and node.form.is_mapping)):
            return False
        if may_be_dropped(own, self._outline.keeps) and (scope.fit is Fit.LOOSE or self._was_empty(likes, node, path)):
            return True
        if scope.fit is Fit.LOOSE and not (like.is_closed or _is_required(own)):
            return False
        if self._outline.keeps.ties or not isinstance(own, LikeTensor):
            raise not_saved(self._template, self._words, own, node, path, likes)
        # A format that keeps no ties may have stored this tensor under another of its names.
        self._awaiting_ties.append((own, node, path, list(likes)))
        return True

    def _was_empty(self, likes: dict[Any, Like], parent: ContainerNode, path: Path) -> bool:
        """Returns whether a key that `parent` lacks is an empty dict which the format has dropped, and not a typo."""
        below = [each for _, each in likes_in(likes[path[-1]])]
        is_dicts = all(isinstance(each, LikeContainer) and each.shell.kind is Kind.MAPPING for each in below)
        # Without `partial`, the key that was meant is reported anyway, unless another rank takes it.
        unread = [key for key in parent.without_attributes() if key not in likes] if self._options.partial else []
        meant = did_you_mean(str(path[-1]), [str(key) for key in unread if (*path[:-1], key) not in self._skips])
        return self._outline.keeps.drops_empty_dicts and is_dicts and not meant

    def _is_all_skipped(self, like: Like, path: Path) -> bool:
        children = by_key(like)
        return path in self._skips or (
            bool(children) and all(self._is_all_skipped(child, path + (key,)) for key, child in children.items())
        )

    def _gained(self, container: Like, node: Node, path: Path, scope: Scope) -> Result:
        """Takes a saved item that a container of the template lacks."""
        is_list = scope.fit is Fit.LOOSE and isinstance(container, LikeContainer) and not is_mapping(container.shell)
        if is_list and set(map(type, by_key(container).values())) == {LikeObject}:
            cause = ValueError(f"an object was {self._words.saved} there, and fmesh cannot make one")
            raise unusable(self._subject, path, cause)
        scope = scope if scope.fit is Fit.CLASSES else scope._replace(fit=Fit.CLASSES, may_be_owned=False)
        return self._match(self._classes.like_for_gained(container, node), node, path, scope)

    def _leave(self, node: Node, path: Path, scope: Scope) -> None:
        """Notes a saved subtree that the template does not have, less what is skipped."""
        if self._options.partial or path in self._skips:
            return
        if self._skips and isinstance(node, ContainerNode) and node.children:
            for key, child in node.without_attributes().items():
                self._leave(child, path + (key,), scope)
        elif scope.is_inner:
            self._uncovered_inner.append(path)
        else:
            self._uncovered.append(node)

    def _is_anothers(self, like: Like, parent: Node, node: Node, scope: Scope) -> bool:
        """Returns whether a saved key that this rank's object lacks belongs to another rank, which must then cover it.

        Otherwise the object gets the key, as it does when its state has simply grown.
        """
        reader = self._reader
        if scope.fit is not Fit.LOOSE or scope.is_inner or scope.placer is not None:
            return False
        if not isinstance(reader, JobRank) or len(reader.team) == 1:
            return False
        # The key is another's if this rank saved the mapping without it, as a loader does with "dp_rank_3". That proves
        # nothing in a job with more ranks than saved, where the ranks have new roles.
        has_grown = len(reader.team) > len(self._outline.savers)
        if reader.rank in parent.saved_by and reader.rank not in node.saved_by and not has_grown:
            return True
        # It is also another's if it holds shards that this rank has no mesh for or that only some ranks saved, while
        # the object has tensors of its own there. That is how the weights of another pipeline stage look.
        split = [each for each in leaf_nodes(node) if isinstance(each, ArrayNode) and is_split(each)]
        stands = node.saved_by is ALL_RANKS and all(map(self._placement.standing_sharding, split))
        return bool(split) and isinstance(like, LikeContainer) and like.has_tensors and not stands

    def _declines(self, parent: Node, node: Node, *, is_live: bool) -> bool:
        """Returns whether this rank leaves optimizer state that only its owner kept, as in ZeRO-1 and Muon.

        Such state goes to the ranks whose optimizer has it now, and to those that saved it, if as many ranks restore.
        """
        reader, savers = self._reader, self._outline.savers
        if node.saved_by == parent.saved_by or not isinstance(reader, JobRank) or len(reader.team) == 1:
            return False
        position = reader.team.position(reader.rank) if len(reader.team) == len(savers) else None
        is_own = is_live or (position is not None and savers[position] in node.saved_by)
        (self._claimed if is_own else self._declined).append(node)
        return not is_own

    def _object(self, like: LikeObject, node: Node, path: Path, scope: Scope) -> Result:
        if is_loader(like) and not scope.is_inner and isinstance(node, PerRankNode) and node.form.over is None:
            own = self._per_rank(like, None, node, path, scope)
            return own.inner if isinstance(own, NewPerRank) else own
        self._loaders.expected.update(path + inner for member in like.members for inner in member.loader_paths)
        if isinstance(node, PerRankNode) and not any(isinstance(state, LikePerRank) for state in like.states):
            raise self._misfit(like, node, path)
        node = self._optimizers.by_parameter(like, node, path)
        if isinstance(node, ContainerNode):
            aliases = {alias: name for member in like.members for alias, name in member.aliases().items()}
            aliases = self._saved_parameters.tied_names(like, node) | aliases
            node = with_names(node, [key for state in like.states for key in by_key(state)], aliases)
            self._renamed.append((node, path))
        results = []
        for member, state, share in zip(like.members, like.states, saved_shares(like.members, node), strict=True):
            results.append(result := self._member(like, member, state, share, path, scope))
            first, first_path = self._first_states.setdefault(id(member.given), (result, path))
            if first is not result:
                self._placement.require_same(first, first_path, result, path)
        return NewStates(like.given, results, path)

    def _member(self, like: LikeObject, member: Member, state: Like, node: Node, path: Path, scope: Scope) -> Result:
        has_keys = isinstance(state, LikeContainer) and is_mapping(state.shell) and bool(state.children)
        try:
            if isinstance(member, GeneratorMember):
                fits = fits_generator(member, self._outline, node)
            else:
                fits = not has_keys or mapped_children(node) is not None
        except ValueError as error:
            raise unusable(self._subject, path, error) from None
        if not fits:
            raise self._misfit(like, node, path)
        if isinstance(member, OptimizerMember) and isinstance(node, ContainerNode):
            return self._optimizer(like, member, by_key(state), node, path, scope)
        if isinstance(member.given, LRScheduler):
            self._optimizers.add_scheduler(member.given, state, node, path)
        return self._match(state, node, path, scope)

    def _optimizer(
        self,
        like: LikeObject,
        member: OptimizerMember,
        live: dict[Any, Like],
        node: ContainerNode,
        path: Path,
        scope: Scope,
    ) -> Result:
        entries, results = self._optimizers.entries(like, member, live, node, path), dict[str, Result]()
        for named in member.named:
            (state, options), own, entry_path = entries[named.name], by_key(live[named.name]), path + (named.name,)
            entry = {"state": kept(own.get("state", ANYTHING)), "options": Constant(None)}
            if state is not None and not member.owns(named):
                if children_of(self._outline, state):
                    self._leave(state, entry_path + ("state",), scope)
            elif state is not None:
                parameter = like.parameters[id(named.parameter)]
                beside = functools.partial(
                    place_state, self._placement, self._saved_parameters, named, parameter, state
                )
                is_whole = parameter.sharding is None or not any(parameter.sharding.spec.partitions)
                inner = scope._replace(placer=beside, may_be_owned=is_whole and not isinstance(member, ZeroMember))
                entry["state"] = self._match(own["state"], state, entry_path + ("state",), inner)
            if options is not None:
                inner = scope._replace(placer=self._placement.unasked)
                entry["options"] = self._match(own["options"], options, entry_path + ("options",), inner)
            results[named.name] = NewContainer(plain_shell(DICT, entry), list(entry.values()))
        if OTHER in node.children and path + (OTHER,) not in self._skips:
            results[OTHER] = self._match(live.get(OTHER, ANYTHING), node.children[OTHER], path + (OTHER,), scope)
        for left, entry_path in self._optimizers.left_over(live, node, path):
            self._leave(left, entry_path, scope)
        return NewContainer(plain_shell(DICT, results), list(results.values()))


def _cannot_deal(outline: Outline, path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} {problem}. To deal the values out yourself, pass skip=[{dotted(path)!r}] and "
        f"{outline.words.how_to_deal_values}.",
        path=path,
    )


def _check_mesh_stands(
    over: Mesh[Any] | None, template: Template, reader: JobRank, outline: Outline, path: Path
) -> None:
    """Where `like` names no mesh for a PerRank, the saved one stands if nothing suggests that the job has changed."""
    savers = outline.savers
    if over is not None and template.meshes:
        if {axis for mesh in template.meshes for axis in axes_of(mesh)}.issuperset(axes_of(over)):
            return
    elif reader.team == savers or (over is None and len(reader.team) == len(savers)):
        return
    along = f"a world of {len(savers)}" if over is None else f"mesh {mesh_text(over)}"
    cure = "Name its mesh there with PerRank(None, over=mesh)"
    raise _cannot_deal(outline, path, f"is a PerRank over {along}, which {template.subject} does not use. {cure}")


def _value_index(
    node: PerRankNode, over: Mesh[Any] | None, reader: OneRank | JobRank, outline: Outline, path: Path
) -> int:
    """Returns the number of the reader's value. `over` is the mesh that the values are dealt along now."""
    rank, saved, savers = reader.rank, len(node.writers), outline.savers
    team = reader.team if isinstance(reader, JobRank) else savers
    if over is not None:
        count, index = over.size, flat_index(over, rank) if holds(over, rank) else None
    elif node.form.over is None and len(team) == len(savers):
        position = team.position(rank)
        count, index = saved, None if position is None else node.writers.position(savers[position])
    else:
        position = team.position(rank)
        count = len(team) if isinstance(reader, JobRank) else saved
        index = position if position is not None and position < saved else None
    if count != saved:
        along = "" if over is None else f", along {mesh_text(over)}"
        raise _cannot_deal(
            outline, path, f"holds one value for each of {saved} ranks, but is wanted for {count}{along}"
        )
    if index is None:
        raise _cannot_deal(outline, path, f"holds no value for rank {rank}")
    return index


def _mesh_of(live: Any) -> Mesh[Any]:
    return live.mesh if isinstance(live, BoundMesh) else ShardReader().read(live)[0]


def _insists(like: Like) -> bool:
    """Returns whether a part of `like` says what must have been saved there."""
    return like.is_closed if isinstance(like, LikeContainer) else not isinstance(like, LikeAnything)


def _is_required(like: Like) -> bool:
    """Returns whether a part of an object's state holds a weight or another object, which must have been saved."""
    return any(
        isinstance(each, LikeObject) or (isinstance(each, LikeTensor) and each.is_strict) for _, each in likes_in(like)
    )


def _saved_paths(outline: Outline, root: Node, skips: Selection, rank: int, prefix: Path = ()) -> Iterator[Path]:
    """Yields the paths that a skip could name. It looks inside a leaf only if a skip leads there."""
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
            yield from _saved_paths(outline, inner, skips, rank, path)


def _item_by_item(node: ValueNode) -> ValueNode | ContainerNode:
    """A list or a tuple of plain values is saved as one value. This opens it up."""
    value = values.decode(node.encoded)
    if type(value) is not list and type(value) is not tuple:
        return node
    items = {index: ValueNode(item) for index, item in enumerate(node.encoded[1:])}
    return ContainerNode(ContainerForm(type(value).__name__), items)
