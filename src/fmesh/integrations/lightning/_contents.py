"""Turns the dict that Lightning would pickle into a tree that fmesh saves, and back.

The tree is that dict, with three more keys. `fmesh_ranks` has what each rank keeps for itself, `fmesh_world_size` how
many there were, and `fmesh_left_out` the names of the hyperparameters that only a pickle could hold.
"""

import argparse
import collections
import datetime
import os
import pathlib
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch.distributed.tensor import DTensor

import fmesh

Checkpoint: TypeAlias = dict[str, Any]

RANKS, WORLD_SIZE = "fmesh_ranks", "fmesh_world_size"
WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"
_LEFT_OUT = "fmesh_left_out"
_HYPERPARAMETERS = {"hyper_parameters": "hparams_type", "datamodule_hyper_parameters": "datamodule_hparams_type"}
"""Where Lightning puts the hyperparameters of the module and of the datamodule, and the class of their container."""
_EXACT = {types.NoneType, bool, int, float, complex, str, bytes, range, torch.Size, torch.dtype, torch.device}
_EXACT |= {datetime.date, datetime.datetime, datetime.timedelta}
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


def _odd_parts(value: Any) -> Iterator[object]:
    """Yields the parts of a value that would not come back as they are without a pickle, such as a class or an enum."""
    if type(value) in _MAPPINGS:
        yield from _odd_parts([*value, *value.values()])
    elif type(value) in _COLLECTIONS:
        for each in value:
            yield from _odd_parts(each)
    elif type(value) in (argparse.Namespace, types.SimpleNamespace):
        yield from _odd_parts(vars(value))
    elif type(value) not in _EXACT and not isinstance(value, torch.Tensor | np.ndarray | np.generic | pathlib.PurePath):
        yield value


class _Unsavable:
    """Stands for a value that is refused. As an object whose state fails, it makes the save raise on every rank."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def state_dict(self) -> NoReturn:
        raise ValueError(
            f"a checkpoint holds tensors and plain values, but this is or has a {self.kind}, which only a pickle would "
            "bring back. Store its plain values instead"
        )

    def load_state_dict(self, state: object) -> NoReturn:
        self.state_dict()


def _checked(value: Any) -> Any:
    if type(value) is dict:
        return {key: _checked(each) for key, each in value.items()}
    return next((_Unsavable(type(odd).__qualname__) for odd in _odd_parts(value)), value)


def _sharded_parts(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns the branches that lead to a DTensor, such as the weights, or a callback's average of them."""
    found = {key: each for key, each in state.items() if any(isinstance(x, DTensor) for x in fmesh.tree.leaves(each))}
    return {key: _sharded_parts(each) if type(each) is dict else each for key, each in found.items()}


def as_tree(checkpoint: Checkpoint, own: Mapping[str, Any], *, is_first_rank: bool) -> Checkpoint:
    """Returns this rank's tree. Of all that is not sharded the first rank's counts, as in Lightning.

    Args:
        own: what this rank is to get back for itself.
    """
    rest = dict(checkpoint)
    shared = {key: rest.pop(key) for key in (WEIGHTS, OPTIMIZERS) if key in rest}
    left_out = {}
    for key, class_key in _HYPERPARAMETERS.items():
        if key in rest:
            given = dict(rest[key])
            left_out[key] = [name for name, value in given.items() if any(True for _ in _odd_parts(value))]
            rest[key] = {name: value for name, value in given.items() if name not in left_out[key]}
            rest.pop(class_key, None)
    tree: Checkpoint = (
        _checked(rest) | shared | {_LEFT_OUT: left_out} if is_first_rank else _sharded_parts(rest | shared)
    )
    return tree | {RANKS: fmesh.PerRank(_checked(dict(own)))}


def read(path: str, without: Collection[str] = ()) -> Checkpoint:
    """Returns Lightning's dict, with whole tensors on the CPU."""
    # Where a folder has the name of the file to save, fsspec moves its temporary file into that folder.
    if (stray := next(pathlib.Path(path).glob("tmp*"), None)) is not None:
        raise fmesh.CheckpointError(
            f"Lightning has saved its own file under the name of the folder {path}, so {stray} is newer than the "
            "checkpoint there. Move that file out under a name of its own, and then load the one that you mean."
        )
    keys = [key for key in fmesh.metadata(path) if key not in (RANKS, WORLD_SIZE, _LEFT_OUT, *without)]
    like: Checkpoint = dict.fromkeys(keys)
    return fmesh.load(path, like=like)


def to_file(path: str | os.PathLike[str], file: str | os.PathLike[str], /, **hyperparameters: object) -> None:
    """Writes a checkpoint as the file that Lightning would have, for `load_from_checkpoint` or a stock Trainer.

    Local, and it holds the whole checkpoint in memory.

    Args:
        hyperparameters: those that the checkpoint could not hold, such as a class.

    Raises:
        CheckpointError: if one of those is not given, since the module would silently take its default.
        FileExistsError: if `file` exists.
    """
    path = os.fspath(path)
    left_out = fmesh.load(path, like={_LEFT_OUT: None})[_LEFT_OUT]
    wanted = [name for names in left_out.values() for name in names]
    if set(wanted) != set(hyperparameters):
        raise fmesh.CheckpointError(
            f"to_file takes the hyperparameters that a checkpoint could not hold. For {path} those are {wanted}, but "
            f"it got {list(hyperparameters)}. Pass each by its name."
        )
    checkpoint = read(path)
    for key, names in left_out.items():
        checkpoint[key] |= {name: hyperparameters[name] for name in names}
    with open(file, "xb") as stream:
        try:
            torch.save(checkpoint, stream)
        except BaseException:
            os.remove(file)
            raise
