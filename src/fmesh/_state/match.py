"""Plans a load: walks the saved tree beside `like`, and checks everything before any memory is allocated."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import attrs

from fmesh._checkpoint.formats.native.source import Source
from fmesh._core.errors import CheckpointError
from fmesh._core.text import did_you_mean, dotted, name_path, some
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import flat_index, holds, mesh_text, ranks_of
from fmesh._state import values
from fmesh._state.build import Bound, Constant, Filled, Own, Result
from fmesh._state.like import Branch, Like, Other, Target, Wrapped
from fmesh._state.outline import ATTRIBUTES, CONTAINERS, FACTORIES, Array, Container, Marked, Node, Simple
from fmesh._state.placement import Blocks
from fmesh._state.union import describe
from fmesh._tree.containers import Kind, Shell
from fmesh._tree.selection import Skips
from fmesh._tree.traversal import Path, leaves_with_path

Place: TypeAlias = Callable[[Node, Array, Path], Result]
"""Decides how a saved array comes back."""

_PLAIN_CLASSES = {cls for cls, _ in CONTAINERS.values()}


class Matcher:
    """`world_size` is None for `load`, which has no job. `left` collects what `like` did not cover."""

    def __init__(self, source: Source, blocks: Blocks, world_size: int | None, skips: Skips) -> None:
        self._source, self._blocks, self._world_size, self._skips = source, blocks, world_size, skips
        self._rank = blocks.rank
        self.left: list[tuple[Path, Node]] = []
        self.left_inside: list[Path] = []
        """Uncovered paths within this rank's value of a PerRank, or within a pickled value."""

    def as_saved(self) -> Result:
        """What this rank saved, or without a rank the union."""
        own = self._rank is not None and self._source.world_size is not None
        return self._take(self._source.root, (), self._blocks.as_saved, own=own)

    def match(self, like: Like, node: Node, path: Path) -> Result:
        if node.form is Simple.PICKLE:
            return self._match_inside(like, self._source.inside(node), path)
        form = node.form
        if type(like) is Target:
            if type(form) is Array and form.is_tensor:
                return self._blocks.as_target(like, node, form, path)
            if like.local is not None and node.children is not None:
                return self._take(node, path, self._blocks.around(like))
            if like.local is None and form is Simple.VALUE:
                return self._value(node, path)
        elif type(like) is Wrapped:
            if isinstance(form, Marked):
                return self._per_rank(node, path, like.given.over, lambda n: self._match_inside(like.inner, n, path))
        elif type(like) is Branch and like.is_explicit:
            if node.children is not None:
                return self._match_branch(like, node, path)
        else:
            return self._take(node, path, self._blocks.unasked, like)
        hint = " Wrap it in fmesh.PerRank." if isinstance(form, Marked) else ""
        raise CheckpointError(
            f"`like` has a {type(like.given).__name__} at {name_path(path)}, but the checkpoint has "
            f"{describe(node)}.{hint}"
        )

    def _saved_keys(self, shell: Shell, node: Node) -> list[Any]:
        """The checkpoint's key for each of `like`'s."""
        saved, form = node.children or {}, node.form
        # Tuples, lists and namedtuples stand in for one another by position. Two namedtuples match by name.
        ours = shell.kind is Kind.SEQUENCE or (shell.kind is Kind.NAMEDTUPLE and form != Container("namedtuple"))
        if ours and isinstance(form, Container) and not form.is_mapping:
            return list(itertools.islice(itertools.chain(saved, itertools.count(len(saved))), len(shell.keys)))
        if self._source.world_size is None:
            return [key if key in saved else str(key) for key in shell.keys]
        return list(shell.keys)

    def _match_branch(self, like: Branch, node: Node, path: Path) -> Result:
        saved, keys = node.children or {}, self._saved_keys(like.shell, node)
        children, found, skips = [], 0, self._skips or None
        for key, child in zip(keys, like.children, strict=True):
            inner, place = saved.get(key), path + (key,)
            found += inner is not None
            if skips and (place in skips or (inner is None and self._all_skipped(child, place))):
                children.append(self._blocks.kept(child))
            elif inner is not None:
                children.append(self.match(child, inner, place))
            elif self._source.world_size is None and not leaves_with_path(child.given):
                children.append(Constant(child.given))
            else:
                others = [each for each in saved if each is not ATTRIBUTES]
                hint = did_you_mean(str(key), [each for each in others if isinstance(each, str) and each not in keys])
                raise CheckpointError(
                    f"`like` has {name_path(place)}, which is not in the checkpoint: {name_path(path)} holds "
                    f"{some([repr(each) for each in others]) or 'nothing'}.{hint}"
                )
        attributes = saved.get(ATTRIBUTES)
        if found + (attributes is not None) < len(saved):
            covered = {*keys, ATTRIBUTES}
            for key, inner in saved.items():
                if key not in covered:
                    self._leave(inner, path + (key,))
        if attributes is None or like.shell.attributes is None:
            return Filled(like.shell, children)
        return Filled(like.shell, children, self._take(attributes, path + (ATTRIBUTES,), self._blocks.unasked))

    def _all_skipped(self, like: Like, path: Path) -> bool:
        if path in self._skips or not isinstance(like, Branch):
            return path in self._skips
        pairs = zip(like.shell.keys, like.children, strict=True)
        return bool(like.children) and all(self._all_skipped(child, path + (key,)) for key, child in pairs)

    def _leave(self, node: Node, path: Path) -> None:
        if path in self._skips:
            return
        if self._skips and node.children:
            for key, child in node.children.items():
                if key is not ATTRIBUTES:
                    self._leave(child, path + (key,))
        else:
            self.left.append((path, node))

    def _take(self, node: Node, path: Path, place: Place, guide: Like | None = None, *, own: bool = False) -> Result:
        """Whatever was saved. `guide` lends its classes. With `own`, only what this rank saved."""
        if node.form is Simple.PICKLE:
            node = self._source.inside(node)
        form = node.form
        if type(form) is Array:
            return place(node, form, path)
        if type(form) is Marked:
            over = self._saved_over(node, path, own=own)
            return self._per_rank(node, path, over, lambda inner: self._take(inner, path, place, guide))
        if type(form) is not Container:
            return self._value(node, path)
        saved = node.children_for(self._rank) if own and self._rank is not None else node.children or {}
        guides: dict[Any, Like] = {}
        if isinstance(guide, Branch):
            guides = dict(zip(self._saved_keys(guide.shell, node), guide.children, strict=True))
        results, skips = {}, self._skips or None
        for key, child in saved.items():
            if not (skips and path + (key,) in skips):
                results[key] = self._take(child, path + (key,), place, guides.get(key), own=own)
            elif key in guides or not form.is_mapping:
                results[key] = Constant(guides.get(key, Other(None)).given)
        attributes = results.pop(ATTRIBUTES, None)
        if skips:
            new = [key for key in guides if key not in saved and self._all_skipped(guides[key], path + (key,))]
            results |= {key: Constant(guides[key].given) for key in new}
        if isinstance(guide, Branch):
            return self._guided(
                guide.shell, form, dict(zip(guides, guide.shell.keys, strict=True)), results, attributes, path
            )
        return Filled(plain_shell(form, results), list(results.values()), attributes)

    def _guided(
        self,
        shell: Shell,
        form: Container,
        own_keys: dict[Any, Any],
        results: dict[Any, Result],
        attributes: Result | None,
        path: Path,
    ) -> Result:
        if shell.kind in (Kind.FIELDS, Kind.NAMEDTUPLE):
            if own_keys.keys() != results.keys():
                raise CheckpointError(
                    f"`like` has a {shell.cls.__name__} with the fields {list(shell.keys)} at {name_path(path)}, but "
                    f"the checkpoint has {list(results)}. Put None there to get a plain container."
                )
            return Filled(shell, [results[key] for key in own_keys], attributes)
        if self._source.world_size is None and {type(key) for key in shell.keys} == {int}:
            own_keys = {key: int(key) for key in results if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", str(key))} | own_keys
        keys = tuple([own_keys.get(key, key) for key in results])
        is_subclass = shell.cls not in _PLAIN_CLASSES and (shell.kind is Kind.MAPPING) == form.is_mapping
        shell = attrs.evolve(shell, keys=keys) if is_subclass else plain_shell(form, keys)
        return Filled(shell, list(results.values()), attributes)

    def _value(self, node: Node, path: Path) -> Result:
        value = values.decode(node.value)
        if not isinstance(value, values.ToBind):
            return Constant(value)
        if self._world_size is not None and ranks_of(value.mesh).highest >= self._world_size:
            raise CheckpointError(
                f"{name_path(path)} is a mesh bound to {mesh_text(value.mesh)}, which does not fit in a world of "
                f"{self._world_size}. Leave it out with skip=[{dotted(path)!r}]; fmesh.load gives it unbound."
            )
        self._blocks.meshes[value.mesh] = None
        return Bound(value.mesh)

    def _saved_over(self, node: Node, path: Path, *, own: bool) -> Mesh[Any] | None:
        """The mesh of a PerRank that `like` does not name. It stands if nothing suggests that the job has changed."""
        form = node.form if self._rank is None else node.form_for(self._rank)
        over, homes = form.over if isinstance(form, Marked) else None, self._blocks.homes
        if own or self._world_size is None:
            return over
        if over is not None and homes:
            axes = {mesh[name] for mesh in homes for name in mesh.axis_names}
            if axes.issuperset(over[name] for name in over.axis_names):
                return over
        elif self._world_size == self._source.world_size:
            return over
        along = f"a world of {self._source.world_size}" if over is None else f"mesh {mesh_text(over)}"
        raise CheckpointError(
            f"{name_path(path)} is a PerRank over {along}, which `like` does not use. "
            f"Name its mesh in `like` with PerRank(None, over=mesh). {_per_rank_cures(path)}"
        )

    def _per_rank(self, node: Node, path: Path, over: Mesh[Any] | None, take: Callable[[Node], Result]) -> Result:
        sources, rank = node.value, self._rank
        if rank is None:
            inners = (self._source.inside(node, index) for index in range(len(sources)))
            each = [self._take(inner, path, self._blocks.as_saved) for inner in inners]
            return Filled(Shell(tuple, Kind.SEQUENCE, ()), each)
        if over is not None:
            count, index = over.size, flat_index(over, rank) if holds(over, rank) else None
        elif node.form == Marked(None) and self._world_size in (None, self._source.world_size):
            count, index = len(sources), sources.position(rank)
        else:
            count, index = self._world_size or len(sources), rank if rank < len(sources) else None
        if count != len(sources):
            raise CheckpointError(
                f"{name_path(path)} holds one value for each of {len(sources)} ranks, but is wanted for {count}"
                f"{'' if over is None else f', along {mesh_text(over)}'}. {_per_rank_cures(path)}"
            )
        if index is None:
            raise CheckpointError(f"{name_path(path)} holds no value for rank {rank}. {_per_rank_cures(path)}")
        return Own(take(self._source.inside(node, index)), over)

    def _match_inside(self, like: Like, inner: Node, path: Path) -> Result:
        before = len(self.left)
        result = self.match(like, inner, path)
        self.left_inside += [left for left, _ in self.left[before:]]
        del self.left[before:]
        return result


def _per_rank_cures(path: Path) -> str:
    return f"To deal the values out yourself, pass skip=[{dotted(path)!r}] and read them all with fmesh.load."


def plain_shell(form: Container, keys: Iterable[Any]) -> Shell:
    cls, kind = CONTAINERS[form.kind]
    setting = FACTORIES[form.setting] if isinstance(form.setting, str) else form.setting
    return Shell(cls, kind, tuple(keys), setting, {})
