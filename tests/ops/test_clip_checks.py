"""What `clip_grad_norm_` refuses, when it says so, and what it must let pass."""

import itertools
import math
import multiprocessing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate

from fmesh import Backend, BindError, bind, clip_grad_norm_, make_mesh
from fmesh._ops import clip_checks
from fmesh._ops.clip_checks import MODULUS, WIDTH, replicas_among

from harness import alone, bound_run, grid, message_of, put, start_fake

MESH = make_mesh((2, 2), ("pp", "dp"))


def copy_of(grad):
    if not isinstance(grad, DTensor):
        return grad.clone()
    # DTensor's own `clone` would reduce a Partial one.
    local = grad.to_local().clone()
    return DTensor.from_local(local, grad.device_mesh, grad.placements, shape=grad.shape, stride=grad.stride())


def with_grads(*grads):
    """None stands for a parameter without a gradient."""
    parameters = [nn.Parameter(torch.zeros(1) if grad is None else torch.empty_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = None if grad is None else copy_of(grad)
    return parameters


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def locals_of(grads):
    return [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads if grad is not None]


def refusal(grads, bound, **options):
    """The message of a call that must be refused, and must leave the gradients as they were."""
    parameters = with_grads(*grads)
    message = message_of(BindError, clip_grad_norm_, parameters, 1e-3, bound, **options)
    assert all(map(torch.equal, locals_of(each.grad for each in parameters), locals_of(grads)))
    return message


def like_a_gpu():
    return mock.patch.object(clip_checks, "costs_a_wait", lambda device: True)


def test_replicas_that_differ_are_refused_on_every_rank():
    def job(backend):
        bound, rank = bind(MESH, backend), backend.rank
        stage, dp = bound.axis_index("pp"), bound.axis_index("dp")
        shared, own = normal(9, 50, 50), torch.tensor([3.0 + stage])
        spike = torch.zeros(10_000).index_fill(0, torch.tensor(77), 3.0 + stage)
        for grads in (
            [own],
            [DTensor.from_local(own, bound.device_mesh, [Replicate()] * 2)],
            [put(grid(6), MESH["dp"], backend, "dp") + stage],
            [torch.tensor([3.0, 4.0]).roll(stage)],
            [torch.tensor([3.0 if stage == dp else -3.0])],
            [shared, normal(stage, 50, 50)],  # Experts of one size have nearly the same norm.
            [shared.bfloat16() * (1 + (rank == 3))],
            [spike],
            [spike.to_sparse()],
            [torch.tensor([1j if stage else -1j])],
        ):
            for norm_type in (1, 2):
                parameters = with_grads(*grads)
                message = message_of(BindError, clip_grad_norm_, parameters, 1e-3, bound, norm_type=norm_type)
                assert "gradients differ" in message and "`distinct`" in message and "(pp=2, dp=2)" in message
        assert "along ('pp',)" in refusal([own + dp], bound, distinct="pp")
        assert clip_grad_norm_(with_grads(own), 1.0, bound, distinct="pp") == 5
        assert clip_grad_norm_(with_grads(own, None if dp else own), 1.0, bound, norm_type=math.inf) == 4

        tiny, split = torch.full((1,), 1e-9), put(grid(6), MESH["dp"], backend, "dp")
        for lacking in range(4):
            assert "lack" in refusal([shared, None if rank == lacking else tiny], bound)
            assert "lack" in refusal([None if rank == lacking else split], bound)
        assert "lack" in refusal([torch.ones(2, 3).T if stage else torch.ones(2, 3)], bound)

        partials = [DTensor.from_local(torch.ones(size), bound["dp"].device_mesh, [Partial()]) for size in (2, 3)]
        for norm_type in (2, math.inf):
            assert "lack" in refusal(partials[: 1 if rank == 2 else 2], bound, norm_type=norm_type)
            assert "lack" in refusal(partials if rank else [], bound, distinct="pp", norm_type=norm_type)
            assert "order" in refusal(partials if dp else partials[::-1], bound, norm_type=norm_type)

        for options in ({"distinct": "pp"}, {"norm_type": 1}, {"norm_type": math.inf}):
            assert "the same max_norm" in refusal([shared], bound, **(options if rank == 1 else {}))
        assert "the same max_norm" in message_of(BindError, clip_grad_norm_, with_grads(shared), 1 + dp, bound)

        model = nn.ParameterList(with_grads(own))
        for used_on in (range(4), [3]):
            generator = model.parameters()
            if rank in used_on:
                list(generator)
            assert "anew" in message_of(ValueError, clip_grad_norm_, generator, 1.0, bound, distinct="pp")
        assert "anew" in message_of(ValueError, clip_grad_norm_, itertools.chain(generator), 1.0, bound)
        assert model[0].grad.equal(own)

    bound_run(4, job)


def test_sound_calls_pass():
    def job(backend):
        bound, rank = bind(MESH, backend), backend.rank
        stage, dp = bound.axis_index("pp"), bound.axis_index("dp")

        def norm(*grads, **options):
            return clip_grad_norm_(with_grads(*grads), 1.0, bound, **options).item()

        three, own = torch.tensor([3.0]), torch.tensor([4.0 * stage])
        for mesh, axes in ((MESH, ()), (MESH["pp"], ()), (MESH, ("dp",))):
            tied = put(three, mesh, backend, *axes)
            assert norm(tied, distinct="pp") == 3 and norm(tied, own, distinct="pp") == 5
        summed = DTensor.from_local(three / 2, bound["pp"].device_mesh, [Partial()])
        assert norm(summed, own, distinct="pp") == 5
        partial = DTensor.from_local(three / 2, bound["dp"].device_mesh, [Partial()])
        assert norm(None if stage else partial, own, distinct="pp") == 5
        experts = put(torch.tensor([3.0, 0.0, 4.0, 0.0]), MESH, backend, ("pp", "dp"))
        assert norm(None if dp else experts) == 5  # An expert that got no tokens has no replica to differ from.
        frozen_or_not = nn.ParameterList(with_grads(three) if stage else [])
        assert clip_grad_norm_(frozen_or_not.parameters(), 1.0, bound, distinct="pp") == 3

        grads = [normal(seed, 4, 3, 2, seed + 1) for seed in range(300)]
        expected = nn.utils.get_total_norm(grads).item()
        assert norm(*(grads if dp else grads[::-1])) == pytest.approx(expected)
        assert norm(*[each.to(memory_format=torch.channels_last) if dp else each for each in grads]) == norm(*grads)
        rounded = [(each * (1 + 2**-8 * normal(rank, *each.shape))).bfloat16() for each in grads]
        assert norm(*rounded, 1e-4 * normal(rank, 5)) == pytest.approx(expected, rel=1e-3)
        assert norm(*[each * (1 + 2**-8 * dp) for each in grads]) == pytest.approx(expected, rel=1e-2)
        assert norm(torch.zeros(3), torch.zeros(0)) == 0

        for norm_type, only_on in itertools.product((1, 2, math.inf), (range(4), [2])):
            for value in (math.nan, math.inf):
                found = norm(three, torch.tensor([1.0, value if rank in only_on else 1.0]), norm_type=norm_type)
                assert found == pytest.approx(value, nan_ok=True)

        for norm_type in (2, math.inf):
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                norm(three, experts, norm_type=norm_type)
            assert all_reduce.call_count == len(MESH.axis_names)

    bound_run(4, job)


def test_on_a_device_that_must_be_waited_for_the_error_comes_one_call_late():
    def job(backend):
        bound, reads, start_reading = bind(make_mesh((2,), ("dp",)), backend), [], clip_checks._start_reading
        sound, unsound = torch.tensor([3.0]), torch.tensor([3.0 + backend.rank])

        def counted(verdict):
            read = start_reading(verdict)
            return lambda: reads.append(verdict) or read()

        with like_a_gpu(), mock.patch.object(clip_checks, "_start_reading", counted):
            assert "differ" in refusal([unsound], bound)
            assert clip_grad_norm_(with_grads(sound), 1.0, bound) == 3
            reads.clear()
            assert clip_grad_norm_(with_grads(sound), 1.0, bound) == 3 and not reads
            (parameter,) = with_grads(unsound)
            assert clip_grad_norm_(parameter, 1.0, bound).isnan() and parameter.grad.equal(unsound) and len(reads) == 1
            assert "differ" in refusal([sound], bound)
            assert "differ" in refusal([unsound], bound)  # After an error, a call counts as the first again.

            partial = DTensor.from_local(sound, bound.device_mesh, [Partial()])
            for grad, expected in ((sound, 3), (partial, 6), (sound, 3)):
                assert clip_grad_norm_(with_grads(grad), 1.0, bound) == expected
            assert "lack" in refusal([partial] * backend.rank, bound)

    bound_run(2, job)


def clip_last(backend, *, is_sound):
    bound, used = bind(make_mesh((1,), ("dp",)), backend), iter([])
    with like_a_gpu():
        for parameters in (with_grads(grid(2)), with_grads(grid(2)) if is_sound else used):
            clip_grad_norm_(parameters, 1.0, bound)


@pytest.mark.parametrize("is_sound", [False, True])
def test_a_last_call_that_was_refused_fails_the_process(is_sound):
    process = multiprocessing.get_context("fork").Process(target=lambda: clip_last(Backend("cpu"), is_sound=is_sound))
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == (0 if is_sound else 1)


def test_closing_the_backend_raises_the_error_of_the_last_call():
    def job():
        with Backend("cpu") as backend:
            clip_last(backend, is_sound=True)
        clip_last(backend := Backend("cpu"), is_sound=False)
        return message_of(ValueError, backend.close)

    assert "anew" in alone(job)


def test_a_fake_job_is_not_refused():
    def job():
        start_fake(4, rank=1)
        with Backend("cpu") as backend:
            return clip_grad_norm_(with_grads(torch.tensor([6.0])), 1.0, bind(MESH, backend)).item()

    assert alone(job) == 3  # This rank's quarter of the square.


def test_the_weights_cancel_and_do_not_dilute_two_large_stages():
    ranks = frozenset(range(5, 261))
    sets = {rank: replicas_among(ranks, rank) for rank in ranks}
    assert sum(each.weigh_integer(-(3**50)) for each in sets.values()) % MODULUS == 0
    assert sum(each.weigh_integer(7 + (rank == 99)) for rank, each in sets.items()) % MODULUS != 0
    weights = torch.stack([sets[rank].weigh_floats(torch.ones(WIDTH)) for rank in sorted(ranks)])
    assert weights.sum(0).norm() < 1e-9
    assert weights[:128].sum(0).norm() > 0.3 * weights.norm()


def test_gradients_of_one_norm_that_differ_in_a_single_row_are_refused():
    def job(backend):
        bound, weight = bind(make_mesh((2,), ("pp",)), backend), torch.nn.Parameter(torch.ones(500, 64))
        for row in range(0, 480, 24):
            weight.grad = torch.zeros(500, 64)
            weight.grad[row + 7 * backend.rank] = 1
            assert "differ" in message_of(BindError, clip_grad_norm_, [weight], 1.0, bound)

    bound_run(2, job)
