"""Compares a function under `torch.compile(fullgraph=True)` with the same function run eagerly."""

import functools

import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fmesh

from harness import alone


def forked(test):
    """Runs a test in a process of its own. Compiling may start CUDA, and a backward pass threads, which spoil forks."""

    @functools.wraps(test)
    def run(**parameters):
        alone(lambda: test(**parameters))

    return run


def exactly(result):
    """What a result must have in common with another: its containers, and the class and value of each leaf."""
    leaves, structure = fmesh.tree.flatten(result)
    return structure, [(type(leaf), leaf.tolist() if torch.is_tensor(leaf) else leaf) for leaf in leaves]


class Compiled:
    def __init__(self, function, backend="eager", **options):
        torch.compiler.reset()
        self._function, self._counter = function, CompileCounterWithBackend(backend)
        self.compiled = torch.compile(function, fullgraph=True, backend=self._counter, **options)

    @property
    def count(self):
        """How many times it has been compiled."""
        return self._counter.frame_count

    def check(self, *arguments):
        with torch._dynamo.config.patch(recompile_limit=64):
            result = self.compiled(*arguments)
        assert exactly(result) == exactly(self._function(*arguments))
        return result
