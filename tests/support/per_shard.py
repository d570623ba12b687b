"""Per-shard programs, each beside the same function on whole tensors, and the comparison of the two."""

import itertools
import math
import random

import torch
from torch.distributed.tensor import DTensor

import fmesh
from fmesh import NamedSharding, P, shard_map


def draw(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]


def placed(wholes, bound, specs):
    shardings = [NamedSharding(bound.mesh, spec) for spec in specs]
    return [each.requires_grad_() for each in fmesh.device_put(list(wholes), shardings, bound.backend)]


def weighted_sum(outputs):
    """A loss to which each element adds differently."""
    wholes = [each.full_tensor() if isinstance(each, DTensor) else each for each in fmesh.tree.leaves(outputs)]
    return sum((each * draw(each.shape, seed=9)[0].to(each.device)).sin().sum() for each in wholes)


def assert_same_function(mapped, whole, wholes, bound, specs):
    """Compares values and gradients, with the inputs sharded as `specs` say."""
    sharded, plain = placed(wholes, bound, specs), [each.clone().requires_grad_() for each in wholes]
    found, expected = mapped(*sharded), whole(*plain)
    for ours, theirs in zip(fmesh.tree.leaves(found), fmesh.tree.leaves(expected), strict=True):
        torch.testing.assert_close(ours.full_tensor().cpu(), theirs, rtol=1e-11, atol=1e-11)
    weighted_sum(found).backward()
    weighted_sum(expected).backward()
    for ours, theirs in zip(sharded, plain, strict=True):
        assert ours.grad.placements == ours.placements and ours.grad.device_mesh == ours.device_mesh
        wanted = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
        # Each replica is compared, where `full_tensor` would take its word.
        block = fmesh.device_put(wanted, fmesh.unbind(ours).sharding, bound.backend).to_local()
        torch.testing.assert_close(ours.grad.to_local(), block, rtol=1e-10, atol=1e-10)


def whole_mlp(x, up, down):
    return (x @ up).relu() @ down


def tensor_parallel(dp, tp, size):
    def mlp(axes, x, up, down):
        return axes.psum(whole_mlp(x, up, down), tp)

    return mlp, whole_mlp, [(12, 3), (3, 12), (12, 5)], (P(dp), P(None, tp), P(tp)), P(dp)


def fsdp_with_sequence_parallelism(dp, tp, size):
    def mlp(axes, x, up, down):
        hidden = whole_mlp(axes.all_gather(x, tp, 1), axes.all_gather(up, dp), axes.all_gather(down, dp, dim=-1))
        return axes.psum_scatter(hidden, tp, dim=1)

    return mlp, whole_mlp, [(12, 12, 12), (12, 12), (12, 12)], (P(dp, tp), P(dp, tp), P(tp, dp)), P(dp, tp)


def experts(dp, ep, size):
    def routed(axes, tokens, weights):
        own = axes.all_to_all(tokens, ep, split_dim=1, concat_dim=0)
        return axes.all_to_all(torch.einsum("ted,edf->tef", own, weights).tanh(), ep, split_dim=0, concat_dim=1)

    def whole(tokens, weights):
        return torch.einsum("ted,edf->tef", tokens, weights).tanh()

    every = tuple(itertools.chain(*[(each,) if isinstance(each, str) else each for each in (dp, ep)]))
    return routed, whole, [(12, 12, 3), (12, 3, 2)], (P(every), P(ep)), P(every)


def ring_attention(dp, cp, size):
    """It is causal, so each rank ignores the blocks that come after its own, though it passes them on."""

    def ring(axes, q, k, v):
        count, own, length = axes.size(cp), axes.index(cp), q.shape[1]
        top, bottom = 0, 0
        for step in range(count):
            if (sender := (own - step) % count) <= own:
                scores = (q @ k.mT).exp()
                scores = scores * torch.ones(length, length, device=q.device).tril() if sender == own else scores
                top, bottom = top + scores @ v, bottom + scores.sum(-1, keepdim=True)
            onwards = [(place, (place + 1) % count) for place in range(count)]
            k, v = axes.ppermute(k, cp, onwards), axes.ppermute(v, cp, onwards)
        return top / bottom

    def whole(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)

    return ring, whole, [(12, 12, 2)] * 3, (P(dp, cp),) * 3, P(dp, cp)


def vocabulary_parallel_loss(dp, tp, size):
    def loss(axes, logits):
        top = axes.pmax(logits.amax(-1), tp)
        return axes.pmean((axes.psum((logits - top[:, None]).exp().sum(-1), tp).log() + 2 * top).mean(), dp)

    return loss, lambda logits: (logits.logsumexp(-1) + logits.amax(-1)).mean(), [(12, 12)], (P(dp, tp),), P()


def pipeline(dp, pp, size):
    """The first stage sends what has no history, and drops what it receives. Only the last one's result counts."""

    def stages(axes, x, weights):
        count, own, carried = axes.size(pp), axes.index(pp), torch.zeros_like(x)
        for step in range(count):
            made = ((carried if own else x) @ weights[0]).tanh() if own == step else torch.zeros_like(x)
            carried = axes.ppermute(made, pp, [(place, place + 1) for place in range(count - 1)])
        return axes.psum(made, pp)

    def whole(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    return stages, whole, [(12, 3), (size, 3, 3)], (P(dp), P(pp)), P(dp)


OVER_TUPLES = [tensor_parallel, fsdp_with_sequence_parallelism, experts, vocabulary_parallel_loss]
PROGRAMS = [*OVER_TUPLES, ring_attention, pipeline]


def check_program(program, bound, outer, inner, wrap=lambda mapped: mapped):
    size = math.prod(bound.shape[name] for name in ((inner,) if isinstance(inner, str) else inner))
    f, whole, shapes, in_specs, out_specs = program(outer, inner, size)
    mapped = wrap(shard_map(f, bound, in_specs=in_specs, out_specs=out_specs))
    for seed in range(2):
        assert_same_function(mapped, whole, draw(*shapes, seed=seed), bound, in_specs)


class Simulation:
    """All ranks in one process. A value is a dict from each coordinate to its block, and a collective is arithmetic."""

    def __init__(self, shape):
        self.shape, self.places = shape, list(itertools.product(*map(range, shape.values())))

    def index(self, place, axis):
        index = 0
        for name in axis:
            index = index * self.shape[name] + place[list(self.shape).index(name)]
        return index

    def peers(self, blocks, place, axis):
        others = [name for name in self.shape if name not in axis]
        found = [each for each in self.places if self.index(each, others) == self.index(place, others)]
        return [blocks[each] for each in sorted(found, key=lambda each: self.index(each, axis))]

    def call(self, blocks, method, axis, *args):
        results = {}
        for place in self.places:
            peers, own = self.peers(blocks, place, axis), self.index(place, axis)
            stacked, count = torch.stack(peers), len(peers)
            if method in ("psum", "pmean", "pmax"):
                results[place] = {"psum": stacked.sum, "pmean": stacked.mean, "pmax": stacked.amax}[method](0)
            elif method == "all_gather":
                results[place] = torch.cat(peers, *args)
            elif method == "psum_scatter":
                results[place] = stacked.sum(0).chunk(count, *args)[own]
            elif method == "all_to_all":
                results[place] = torch.cat([each.chunk(count, args[0])[own] for each in peers], args[1])
            else:
                results[place] = sum((peers[source] for source, to in args[0] if to == own), 0 * peers[0])
        return results

    def split(self, whole, partitions):
        blocks = dict.fromkeys(self.places, whole)
        for dim, axis in enumerate(partitions):
            count = math.prod(self.shape[name] for name in axis)
            blocks = {place: block.chunk(count, dim)[self.index(place, axis)] for place, block in blocks.items()}
        return blocks

    def join(self, blocks, partitions):
        for dim, axis in enumerate(partitions):
            blocks = self.call(blocks, "all_gather", axis, dim)
        return blocks[self.places[-1]]


def random_program(rng, shape):
    """Returns the specs of an input, some steps, and the specs of the output. Some ranks ignore some results."""

    def size(axis):
        return math.prod(shape[name] for name in axis)

    def partitions():
        names = rng.sample(list(shape), rng.randint(0, len(shape)))
        cut = rng.randint(0, len(names))
        return tuple(names[:cut]), tuple(names[cut:])

    first, last, steps = partitions(), partitions(), []
    dims = [12 // size(axis) for axis in first]
    for _ in range(rng.randint(0, 5)):
        method = rng.choice(["psum", "pmean", "pmax", "all_gather", "psum_scatter", "all_to_all", "ppermute"])
        axis = tuple(rng.sample(list(shape), 1 if method == "ppermute" else rng.randint(1, len(shape))))
        count, split, concat = size(axis), rng.randrange(2), rng.randrange(2)
        if method in ("psum_scatter", "all_to_all") and dims[split] % count:
            continue
        pairs = list(zip(*[rng.sample(range(count), count) for _ in range(2)], strict=True))[rng.randrange(count) :]
        args = {"all_gather": (concat,), "psum_scatter": (split,), "all_to_all": (split, concat), "ppermute": (pairs,)}
        before = list(dims)
        dims[split] //= count if method in ("psum_scatter", "all_to_all") else 1
        dims[concat] *= count if method in ("all_gather", "all_to_all") else 1
        ignoring = rng.sample(range(size(shape)), rng.randint(0, size(shape))) if dims == before else []
        steps.append((method, axis, args.get(method, ()), ignoring if rng.random() < 0.5 else []))
    if left_out := tuple(name for name in rng.sample(list(shape), len(shape)) if name not in last[0] + last[1]):
        steps.append((rng.choice(["psum", "pmean"]), left_out, (), []))
    return first, steps, last


def check_random_program(seed, bound, wrap=lambda mapped: mapped):
    rng, every, simulation = random.Random(seed), bound.mesh.axis_names, Simulation(bound.shape)
    first, steps, last = random_program(rng, bound.shape)
    branches = any(ignoring for *_, ignoring in steps)

    def f(axes, x):
        own = axes.index(every) if branches else 0
        for method, axis, args, ignoring in steps:
            x = (x * (1 + own / 7) + 0.3).sin()
            result = getattr(axes, method)(x, axis[0] if len(axis) == 1 else axis, *args)
            x = x if own in ignoring else result
        return x

    def whole(x):
        blocks = simulation.split(x, first)
        own = {place: simulation.index(place, every) if branches else 0 for place in blocks}
        for method, axis, args, ignoring in steps:
            blocks = {place: (block * (1 + own[place] / 7) + 0.3).sin() for place, block in blocks.items()}
            results = simulation.call(blocks, method, axis, *args)
            blocks = {place: (blocks if own[place] in ignoring else results)[place] for place in blocks}
        return simulation.join(blocks, last)

    mapped = wrap(shard_map(f, bound, in_specs=(P(*first),), out_specs=P(*last)))
    stored = rng.choice([first, random_program(rng, bound.shape)[0]])
    assert_same_function(mapped, whole, draw((12, 12), seed=seed), bound, [P(*stored)])
