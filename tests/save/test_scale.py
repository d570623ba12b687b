import pytest

from simulation import simulate


def test_no_message_grows_as_tensors_times_ranks():
    few, more_ranks, more_tensors, both = (simulate(tensors, ranks) for tensors in (100, 1000) for ranks in (256, 4096))
    for name in ("manifest bytes", "rank 0 receives", "rank receives"):
        assert both[name] <= 1.05 * (more_ranks[name] + more_tensors[name] - few[name]), name


@pytest.mark.slow
def test_keys_of_their_own_cost_tensors_plus_ranks():
    few, more_ranks, more_tensors, both = (
        simulate(tensors, ranks, own_keys=True) for tensors in (200, 600) for ranks in (32, 128)
    )
    for name in ("manifest bytes", "rank 0 receives", "rank receives"):
        assert both[name] <= 1.25 * (more_ranks[name] + more_tensors[name] - few[name]), name
