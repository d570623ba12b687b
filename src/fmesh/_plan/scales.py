"""Keeps float8 codes and their scales together. A code alone is no weight: 448 may stand for 0.055."""

import collections
import functools
import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path
from fmesh._outline.nodes import STORED, ArrayNode, Node, Outline, Words, walk
from fmesh._plan.like import LikeInfo, LikeTensor, Template
from fmesh._plan.plan import JobRank, Wanted
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path

CODE_DTYPES = frozenset({torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz})
_SCALE_WORDS = frozenset({"scale", "scales", "scaling", "qscale"})
_FILLERS = _SCALE_WORDS | {"inv", "inverse", "factor", "global", "block", "weight", "weights", "w", "codes", "data"}


def _words(name: str) -> list[str]:
    return re.findall(r"[^._]+", name.lower())


def _subject(name: str) -> tuple[str, ...]:
    """Returns one key for "up.weight", "up.weight_scale_inv" and "up.scale", but another for "up.input_scale"."""
    return tuple([word for word in _words(name) if word not in _FILLERS])


def pair_with_scales(tensors: Iterable[tuple[Path, object]]) -> dict[Path, list[Path]]:
    """Returns the scales of each tensor of float8 codes that has any. No format marks them, so this goes by names."""
    codes, scales = [], collections.defaultdict(list)
    for path, dtype in tensors:
        if dtype in CODE_DTYPES:
            codes.append(path)
        if not _SCALE_WORDS.isdisjoint(_words(dotted(path))):
            scales[_subject(dotted(path))].append(path)
    found = {}
    for path in codes:
        subjects = dict.fromkeys([_subject(dotted(path)), _subject(dotted(path).rpartition(".")[0])])
        others = [each for subject in subjects for each in scales.get(subject, ()) if each != path]
        if own := [each for each in others if _count_scale_words(each) > _count_scale_words(path)]:
            found[path] = own
    return found


def _count_scale_words(path: Path) -> int:
    """A model may have such a word in the name of a layer, and so in the names of all that layer's tensors."""
    return sum(word in _SCALE_WORDS for word in _words(dotted(path)))


def saved_scales(root: Node, prefix: Path = ()) -> Mapping[Node, Sequence[tuple[Path, ArrayNode]]]:
    """Returns the scales of each node of codes in an outline."""
    nodes = {path: node for path, node in walk(root, prefix) if isinstance(node, ArrayNode) and node.form.is_tensor}
    paired = pair_with_scales((path, node.form.read_as) for path, node in nodes.items())
    return {nodes[path]: [(each, nodes[each]) for each in scales] for path, scales in paired.items()}


def needs_its_scale(path: Path, scale: Path, words: Words = STORED) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} holds float8 codes, which are weights only together with the scale {name_path(scale)}. "
        f"Take both as they were {words.saved}, or multiply them {words.how_to_dequantise}.",
        path=path,
    )


class ScaleCheck:
    """Checks the float8 tensors of one plan. It looks at names only once it meets such a tensor."""

    def __init__(self, template: Template, outline: Outline) -> None:
        self._template, self._words = template, outline.words
        self._unsearched: list[tuple[Node, Path]] = [(outline.root, ())]
        self._saved: dict[Node, Sequence[tuple[Path, ArrayNode]]] = {}

    def _needs_quantising(self, path: Path, scale: Path) -> CheckpointError:
        words = self._words
        return CheckpointError(
            f"{self._template.subject} has float8 codes at {name_path(path)}, which go with the scale "
            f"{name_path(scale)}, but {words.source} has the weights themselves. {words.restore.capitalize()} them in "
            f"their {words.saved} dtype, and quantise them afterwards.",
            path=path,
        )

    def add_tree(self, root: Node, path: Path) -> None:
        """Adds the outline of a PerRank's value or of a pickle, which lies outside the root's."""
        self._unsearched.append((root, path))

    def _scales_of(self, node: ArrayNode) -> Sequence[tuple[Path, ArrayNode]]:
        if node.form.read_as not in CODE_DTYPES:
            return ()
        while self._unsearched:
            self._saved |= saved_scales(*self._unsearched.pop())
        return self._saved.get(node, ())

    @functools.cached_property
    def _in_like(self) -> Mapping[Path, Sequence[Path]]:
        likes = [(path, like) for path, like in self._template.likes() if isinstance(like, LikeTensor | LikeInfo)]
        return pair_with_scales(
            (path, like.local.dtype if isinstance(like, LikeTensor) else like.given.dtype) for path, like in likes
        )

    def _scales_in_like(self, node: ArrayNode, dtype: object, path: Path) -> Sequence[Path]:
        """Returns the scales beside codes that `like` has for an array which was not saved as codes."""
        return self._in_like.get(path, ()) if dtype in CODE_DTYPES and node.form.read_as not in CODE_DTYPES else ()

    def check_cast_is_an_option(self, node: ArrayNode, dtype: object, path: Path) -> None:
        """Raises in the place of an error that would advise `cast`."""
        if scales := self._scales_of(node):
            raise needs_its_scale(path, scales[0][0], self._words)
        if own := self._scales_in_like(node, dtype, path):
            raise self._needs_quantising(path, own[0])

    def check(self, wanted: Sequence[Wanted], skips: Selection) -> None:
        """Codes come without their scale only in their own dtype, and only to `load` or where the scale is skipped."""
        float8 = [each for each in wanted if each.array.form.read_as in CODE_DTYPES or each.cast_to in CODE_DTYPES]
        if not float8:
            return
        names, paths = {each.array.name for each in wanted}, {each.path for each in wanted}
        is_load = not isinstance(self._template.reader, JobRank)
        for each in float8:
            for path, scale in self._scales_of(each.array):
                if scale.name not in names and (each.cast_to is not None or not (is_load or skips.covers(path))):
                    raise needs_its_scale(each.path, path, self._words)
            if unread := [
                path for path in self._scales_in_like(each.array, each.cast_to, each.path) if path not in paths
            ]:
                raise self._needs_quantising(each.path, unread[0])
