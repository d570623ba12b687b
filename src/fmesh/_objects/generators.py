"""Generators of random numbers: torch's, Python's and numpy's. The modules `random` and `numpy.random` count too."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fmesh._objects.members import Member, tensors_in
from fmesh._tree.traversal import Path

SEEDS = "seed_sequence"
"""The key for what a numpy generator's `spawn` goes by, which is no part of its own `state`."""
_CAN_SET_SEEDS = np.lib.NumpyVersion(np.__version__) >= "2.0.0"


def _bits_of(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    bits = _bits_of(generator)
    return bits.state | ({SEEDS: bits.seed_seq.state} if type(bits.seed_seq) is np.random.SeedSequence else {})


def _set_state(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif generator is np.random or isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    else:
        bits, own = _bits_of(generator), {key: value for key, value in state.items() if key != SEEDS}
        bits.state = own
        if SEEDS in state and _CAN_SET_SEEDS:  # Only unpickling can replace a seed sequence.
            bits.__setstate__((own, np.random.SeedSequence(**state[SEEDS])))


@contextlib.contextmanager
def undisturbed(generators: Sequence[object]) -> Iterator[None]:
    """Undoes whatever the block draws from these generators."""
    states = list(map(_get_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


class GeneratorMember(Member):
    order = 3  # Generators are loaded last, since other objects may draw numbers while they load.

    def __init__(self, generator: object) -> None:
        super().__init__(generator, _get_state(generator))

    def refresh(self) -> None:
        """Takes the state anew, since other objects may have drawn numbers while they gave theirs."""
        self.state = _get_state(self.given)

    @property
    def modules(self) -> Mapping[Path, torch.nn.Module]:
        return {}

    def in_place(self) -> list[torch.Tensor]:
        return tensors_in(self.state)  # `get_state` has made a copy already.

    def load(self, state: Any) -> None:
        _set_state(self.given, state)
