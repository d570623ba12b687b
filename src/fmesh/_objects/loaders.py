"""torchdata's loaders and samplers. Their state is a place in one rank's share of the data, even if equal on all."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from fmesh._objects.generators import GeneratorMember, undisturbed
from fmesh._objects.members import Member, near
from fmesh._tensors.per_rank import PerRank
from fmesh._torch import loaders

SHARES = "(shares)"
"""A key that fmesh adds to a loader's state: into how many shares its DistributedSampler divides the data."""
_GENERATOR = "(generator)"
"""Another: the state of the loader's own generator, which gives later epochs their order and their workers' seeds."""
_TELLING_KEYS = (
    {"_num_yielded"},  # A StatefulDataLoader without workers, or the source of a chain of nodes.
    {"_snapshot", "_steps_since_snapshot"},  # One with workers.
    {"dataset_node_states", "datasets_exhausted"},
    {"samples_yielded", "sampler_state"},
    {"samples_yielded", "sampler_iter_state"},
    {"examples_iterable"},  # An IterableDataset of the library `datasets`.
)
_EXACT_KEYS = ({"root", "num_yielded"}, {"yielded"}, {"yielded", "generator"})
"""The states of a `nodes.Loader` and of samplers. These words are common, so only a dict with no other key counts."""
_KEY_OF_A_SHARE = re.compile(r"dp_rank_\d+")


def is_loader_state(keys: Collection[Any]) -> bool:
    """Whether a dict with these keys is the state of a loader that fmesh knows."""
    return any(all(key in keys for key in telling) for telling in _TELLING_KEYS) or (
        len(keys) <= 3 and set(keys) - {SHARES} in _EXACT_KEYS
    )


def key_of_shares(keys: Collection[Any]) -> str | None:
    """Returns the key under which a loader's state says into how many shares the data is divided, if it has one."""
    if SHARES in keys:
        return SHARES
    key = "dp_world_size" if "dp_world_size" in keys else "world_size"  # These are torchtitan's, in 0.4 and in 0.3.
    return key if key in keys and any(type(each) is str and _KEY_OF_A_SHARE.fullmatch(each) for each in keys) else None


def _loaders_in(given: object) -> list[Any]:
    """Returns torchdata's objects among `given` and what it refers to, such as the loader of a trainer."""
    if not loaders.is_in_use() or isinstance(given, torch.optim.Optimizer):
        return []
    return [given] if loaders.is_torchdatas(given) else list(filter(loaders.is_torchdatas, near(given)))


@contextlib.contextmanager
def only_looking(given: object) -> Iterator[None]:
    """Lets the block ask an object of a target for its state, without starting a loader that may yet be skipped."""
    with contextlib.ExitStack() as stack:
        for loader in _loaders_in(given):
            stack.enter_context(loaders.left_unstarted(loader))
        yield


def prepare_to_resume(members: Sequence[Member]) -> None:
    """Keeps the loaders of restored objects from disturbing restored generators when they find their place."""
    generators = [member.given for member in members if isinstance(member, GeneratorMember)]
    generators += [own for each in members if isinstance(each, LoaderMember) for own in each.restored_generators]
    for member in members:
        for loader in _loaders_in(member.given) if type(member) in (Member, LoaderMember) else ():
            loaders.prepare_to_resume(loader, functools.partial(undisturbed, generators))


def _has_per_rank(state: object) -> bool:
    parts: Iterable[object] = state.values() if isinstance(state, Mapping) else ()
    return isinstance(state, PerRank) or any(map(_has_per_rank, parts))


def tells_ranks_apart(state: object) -> bool:
    """Whether the state that a loader gives says by itself which part is whose."""
    return _has_per_rank(state) or (isinstance(state, Mapping) and key_of_shares(state) is not None)


def _own_generator(loader: object) -> torch.Generator | None:
    generator = loader.generator if isinstance(loader, DataLoader) else None
    return None if generator is torch.default_generator else generator


def _additions(loader: object) -> dict[str, object]:
    """Returns what a loader needs to go on exactly, but leaves out of its state."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    sampler = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
    found: dict[str, object] = {} if sampler is None else {SHARES: int(sampler.num_replicas)}
    if (generator := _own_generator(loader)) is not None:
        found[_GENERATOR] = generator.get_state()
    return found


class LoaderMember(Member):
    def __init__(self, loader: Any) -> None:
        state = loaders.noted_state(loader) or loader.state_dict()
        self.is_per_rank = not tells_ranks_apart(state)
        self.loader_paths = [()] if self.is_per_rank else []
        self.restored_generators: list[torch.Generator] = []
        super().__init__(loader, state | _additions(loader) if self.is_per_rank and type(state) is dict else state)

    def in_place(self) -> list[torch.Tensor]:
        return []

    def load(self, state: Any) -> None:
        if type(state) is dict:
            if _GENERATOR in state and (generator := _own_generator(self.given)) is not None:
                self.restored_generators = [generator.set_state(state[_GENERATOR])]
            state = {key: value for key, value in state.items() if key not in (SHARES, _GENERATOR)}
        super().load(state)
