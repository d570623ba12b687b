"""What Trainer and Lightning both need beside the weights: the state of the generators, and a rule for buffers."""

import random
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

Randomness: TypeAlias = dict[str, Any]
"""The states of one rank's generators, as a tree that a checkpoint holds."""


def randomness(devices: Sequence[torch.device], others: Sequence[torch.Generator] = ()) -> Randomness:
    """Takes the states of the global generators of Python, numpy, the CPU and these GPUs, and those of `others`."""
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gauss),  # As numbers, the words would swell the manifest.
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"],
        "others": [generator.get_state() for generator in others],
    }


def set_randomness(state: Randomness, devices: Sequence[torch.device], others: Sequence[torch.Generator] = ()) -> None:
    """The inverse of `randomness`. A GPU or a generator that the saving run did not have keeps its state."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for device, saved in zip([each for each in devices if each.type == "cuda"], state["cuda"], strict=False):
        torch.cuda.set_rng_state(saved, device)
    for generator, saved in zip(others, state["others"], strict=False):
        generator.set_state(saved)


def buffers_of(model: torch.nn.Module, key: str) -> re.Pattern[str]:
    """Returns a pattern for the paths of a model's buffers, where the model lies under `key`.

    Those of batch norm differ between ranks. The first rank's are saved, as both frameworks do it.
    """
    names = sorted({re.escape(name.rpartition(".")[2]) for name, _ in model.named_buffers(remove_duplicate=False)})
    return re.compile(rf"^{key}\.(.*\.)?({'|'.join([*names, '_extra_state'])})(\.|$)")
