"""A lazy tree gives what real tensors gave where it was written, however deep it is and whatever modes are on."""

import contextlib
import functools
import itertools
import weakref
from unittest import mock

import pytest
import torch

import fmesh
from fmesh import TreeError, load
from fmesh._formats.lazy import evaluation

from compare import assert_same
from harness import bytes_read, grid, message_of
from pretrained import write_folder

REAL = {
    "q": torch.tensor([3, 255, 256, 257, 2049, 2**24 + 1]),
    "mask": torch.tensor([True, False, True, True, False, True]),
    "w": grid(4, 4).sin(),
}


@pytest.fixture
def lazy(tmp_path):
    return load(write_folder(tmp_path, REAL), lazy=True)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def on_integers(tree):
    q, mask = tree["q"], tree["mask"]
    compared = [q > 256.5, q == 256.0, q <= 2.0**24, q != 2048.0, q > 2**24, mask >= 0.999, torch.isin(q, 256.0)]
    promoted = [
        q * 0.1,
        q / 3,
        q / q[3],
        q / q.flip(0),
        1.5 - q,
        q.sqrt(),
        q.sin(),
        mask * 0.1,
        q.clamp(max=256.5),
        q**0.5,
    ]
    promoted += [q // 2.5, q.logsumexp(0), torch.where(mask, q, 0.5), torch.float_power(q, 0.5), torch.atan2(q, q + 1)]
    unaffected = [q.masked_fill(mask, 2.0), q.sum(dtype=torch.float64), q.double() * 0.1, q.view(torch.float64)]
    return [*compared, *promoted, *unaffected, q * tree["w"][0, 1], torch.full_like(mask, 1.0), q.flip(0) + 1]


@pytest.mark.parametrize(
    ("written", "read"), list(itertools.permutations([torch.float32, torch.bfloat16, torch.float64], 2)), ids=str
)
def test_the_default_dtype_counts_as_it_was(written, read, lazy):
    with default_dtype(written):
        deferred, expected = on_integers(lazy), on_integers(REAL)
    with default_dtype(read), mock.patch.object(torch, "set_default_dtype", side_effect=AssertionError):
        found = load(deferred)
    assert_same(found, expected)


def test_autocast_and_the_default_device_count_as_they_were(lazy):
    def compute(tree):
        w = tree["w"]
        return [w @ w, torch.nn.functional.linear(w, w).softmax(0), torch.cat([w, w.bfloat16()]), w.bfloat16().prod()]

    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    modes = [contextlib.nullcontext, autocast, torch.inference_mode]
    for written in itertools.combinations(modes, 2):
        with written[0](), written[1]():
            deferred, expected = compute(lazy), compute(REAL)
        for read in (*modes, functools.partial(torch.device, "meta")):
            with read():
                found = load(deferred)
            assert_same(found, expected)


def test_a_source_that_contains_itself_is_refused(lazy, tmp_path):
    lazy["first"] = lazy["second"] = lazy
    calls = [
        load,
        fmesh.metadata,
        lambda tree: fmesh.restore_into(tree, {}),
        lambda tree: fmesh.export(tree, tmp_path / "out.safetensors"),
    ]
    assert all("must not contain itself" in message_of(TreeError, call, lazy) for call in calls)


def through_a_move_twice(x, w):
    moved = (x * 0.5).T
    return moved[:2].repeat(2, 1) + (w * 2)[:1] + moved[2:].repeat(2, 1) * 0.5


CHAINS = {
    "sums": (400, lambda x, w: x + w),
    "sums from the right": (400, lambda x, w: w * 2 + x),
    "running means": (200, lambda x, w: x + (w - x) / 3),
    "moves used twice": (50, through_a_move_twice),
    "cats": (1024, lambda x, w: torch.cat([x, w[:1]])),
    "views": (1100, lambda x, w: x.T),
    "casts": (400, lambda x, w: x.half().double()),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_deep_chain_gives_its_value_in_little_memory(name, lazy):
    count, step = CHAINS[name]
    deferred, expected = (functools.reduce(step, [tree["w"]] * count, tree["w"]) for tree in (lazy, REAL))
    alive, counts, computed = weakref.WeakValueDictionary(), [0], evaluation.computed

    def counting(call, inputs):
        result = alive[call] = computed(call, inputs)
        counts.append(len(alive))
        return result

    with mock.patch.object(evaluation, "computed", counting), bytes_read() as sizes:
        assert_same(load(deferred), expected.contiguous())
    assert max(counts) < 8 and len(counts) < 8 * count and sum(sizes) <= 64 * (count + 1)
