"""Which steps a run may resume from. An answer that starts it afresh, or from an earlier step, has to be proved."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence

import attrs

from fmesh._checkpoint.series import listing
from fmesh._checkpoint.series.listing import Step
from fmesh._core.errors import CheckpointError
from fmesh._formats.file_names import MANIFEST, TORCH_MARKERS, generation_of
from fmesh._formats.native import generations
from fmesh._storage import locations
from fmesh._storage.interface import Denied, Storage, incomplete, where

_MOST_LOOKS = 100
_SEARCH_DEPTH = 3
_WEIGHTS = re.compile(r".*\.(safetensors|distcp|ckpt)|.*(model|optim|weights|checkpoint|ckpt).*\.bin")
_PICKLE = re.compile(r".*\.pth?(\.tar)?")
_NO_STATE = re.compile(r"(^|/)(data(sets?)?/|[^/]*(args|config|hparams|vocab|token)[^/]*$)")
"""For the path of a pickle below the root. Any other pickle counts as a checkpoint."""
_NO_FOLDER = re.compile(r"\..*|.*\.(log|out|err|txt|md|csv|jsonl?|ya?ml|toml|py|png)")


@attrs.frozen
class _Look:
    folders: Sequence[tuple[int, str]]
    numbers: Sequence[int]
    trouble: str | None


def newest_steps(root: Storage, *, only_latest: bool) -> Sequence[Step]:
    """The committed steps, newest first, or only the latest, which must then have all its files.

    A trainer may be saving and pruning meanwhile. So unless the newest folder is a sound step, two looks must agree.
    """
    earlier = None
    for _ in range(_MOST_LOOKS):
        folders = listing.step_folders(root)
        steps = list(itertools.islice(listing.newest_first(root, folders), 1 if only_latest else None))
        trouble = next(_troubles(root, folders, steps[0] if steps else None, only_latest=only_latest), None)
        look = _Look(folders, [step.number for step in steps], trouble)
        if look == earlier and trouble is not None:
            raise CheckpointError(trouble)
        if look == earlier or (steps and steps[0].number == folders[-1][0] and trouble is None):
            return steps
        earlier = look
    raise CheckpointError(f"the steps in {root.location} changed during each of {_MOST_LOOKS} listings. Try again.")


def _troubles(
    root: Storage, folders: Sequence[tuple[int, str]], newest: Step | None, *, only_latest: bool
) -> Iterator[str]:
    for number, folder in reversed(folders):
        if newest is not None and number <= newest.number:
            break
        if (found := unfinished_copy(root, folder) or _foreign_weights(root, folder)) is not None:
            yield found
    if newest is None:
        for path in _stray_checkpoints(root, "", _SEARCH_DEPTH):
            yield (
                f"{root.location} has no step, but it is no fresh start either, since it holds {path}. To resume from "
                "a checkpoint of fmesh's or torch's, move it to a folder `step-<n>` there. Otherwise restore it by its "
                "path, and give the series a root of its own."
            )
    elif only_latest and (lack := listing.lack_in(root, newest)) is not None:
        yield str(incomplete(f"step {newest.number} is the latest, but {lack}"))


def unfinished_copy(root: Storage, folder: str) -> str | None:
    """Why a step's folder that has no manifest may hold a step all the same, if it may."""
    if listing.is_link(root, folder):
        try:
            locations.check_links(where(root, folder))
        except CheckpointError as error:
            return str(error)
    if generations.without_manifest(root.below(folder)) is None:
        return None
    return str(incomplete(f"{where(root, folder)} has committed data, but no {MANIFEST}."))


def _foreign_weights(root: Storage, folder: str) -> str | None:
    """The same for files that are not the series' own. Beside an unfinished save of ours they are only extras."""
    if (found := next(_stray_checkpoints(root.below(folder), f"{folder}/", _SEARCH_DEPTH - 1), None)) is None:
        return None
    return (
        f"{where(root, folder)} is newer than every step, and has neither {MANIFEST} nor torch's hidden "
        f"{TORCH_MARKERS[0]}, but it holds {found}. If it is being written or copied, try again. Otherwise move it out "
        "of the series, and restore it by its path if you want it."
    )


def _stray_checkpoints(storage: Storage, prefix: str, depth: int) -> Iterator[str]:
    """The files of any checkpoint that lies here or in the folders below, by their paths from the root."""
    names = list(generations.names_in(storage))
    if any(map(generation_of, names)) and MANIFEST not in names:
        yield from [prefix + found] if (found := generations.without_manifest(storage)) else []
        return
    for name in names:
        if (
            name in (MANIFEST, *TORCH_MARKERS)
            or _WEIGHTS.fullmatch(name)
            or (_PICKLE.fullmatch(name) and not _NO_STATE.search(prefix + name))
        ):
            yield prefix + name
    for name in itertools.filterfalse(_NO_FOLDER.fullmatch, names) if depth else ():
        # A folder that this user may not read, as lost+found, is no run's. A bucket's outage proves nothing.
        with contextlib.suppress(Denied if storage.is_object_store else CheckpointError):
            yield from _stray_checkpoints(storage.below(name), f"{prefix}{name}/", depth - 1)
