import torch

from fmesh import CheckpointError, PerRank, restore, save

from compare import assert_same
from harness import bound_run, grid, message_of
from models import MLP


def test_a_skip_reaches_into_flat_keys_and_must_match_something(tmp_path):
    def job(backend):
        save(tmp_path, {"model": MLP(0).state_dict(), "own": PerRank({"a": 1, "b": 2})}, backend)
        like = {"model": MLP(1).state_dict(), "own": PerRank({})}
        for skip in (["model.down"], "model.down", [("model", "down")], ["model.down.weight", ["model", "down.bias"]]):
            found = restore(tmp_path, backend, like=like, skip=skip)["model"]
            assert found["up.bias"].equal(MLP(0).up.bias) and found["down.bias"] is like["model"]["down.bias"]
        assert restore(tmp_path, backend, like=like, skip=["own.a"])["own"].value == {"b": 2}
        for skip, text in [
            (["modle"], "'modle'"),
            (("model", "up.bias"), "'up.bias'"),
            (["model.do", "own.c"], "'own.c'"),
        ]:
            found = message_of(CheckpointError, restore, tmp_path, backend, like=like, skip=skip)
            assert found.startswith("skip names") and text in found
        new = {f"new on {backend.rank}": grid(1)}
        assert restore(tmp_path, backend, like=like | new, skip=["new on 0", "new on 1"]).keys() > new.keys()

    bound_run(2, job)


def test_what_is_skipped_keeps_its_value_and_its_ties(tmp_path):
    def job(backend):
        save(tmp_path, {"embed": {"w": grid(2)}, "head": {"w": grid(2) + 5}, "config": {"a": 1}}, backend)
        tied = torch.zeros(2)
        like = {"embed": {"w": tied}, "head": {"w": tied}, "config": {"a": 0, "new": 5}}
        found = restore(tmp_path, backend, like=like, skip=["head", "config.new"])
        assert_same(found, {"embed": {"w": grid(2)}, "head": {"w": grid(2)}, "config": {"a": 1, "new": 5}})
        assert found["head"]["w"] is found["embed"]["w"]

    bound_run(1, job)


def test_donated_tensors_that_overlap_get_the_right_values_or_an_error(tmp_path):
    def job(backend):
        def donate(saved, like):
            save(tmp_path, saved, overwrite=True)
            return restore(tmp_path, backend, like=like, donate=True)

        whole, memory = grid(3, 3), torch.zeros(3, 3)
        for views in (lambda w: [w, w.T], lambda w: [w[:, :1], w[:, 1:]], lambda w: [w[1], w]):
            assert_same(donate(views(whole), views(memory.zero_())), views(whole))
            assert memory.equal(whole)
        for saved, like, text in [
            ([whole, whole + 1], [memory, memory.T], "'0' shares memory"),
            ([whole, grid(1) + 9, grid(1)], [memory, memory[1, :1], torch.zeros(1)], "'0' shares memory"),
            ([whole], [torch.zeros(5).unfold(0, 3, 1)], "'0' shares memory"),
            ([whole], [torch.zeros(3).expand(3, 3)], "'0': it is expanded"),
        ]:
            assert text in message_of(CheckpointError, donate, saved, like)

    bound_run(1, job)


def test_a_skip_reaches_into_a_list_of_plain_values(tmp_path):
    def job(backend):
        save(tmp_path, {"scheduler": {"base_lrs": [0.1, 0.2], "betas": (0.9, 0.99)}, "own": PerRank([1, 2])}, backend)
        like = {"scheduler": {"base_lrs": [5.0, 6.0], "betas": (7.0, 8.0)}, "own": PerRank([3, 4])}
        found = restore(tmp_path, backend, like=like, skip=["scheduler.base_lrs.0", ("scheduler", "betas", 1), "own.1"])
        assert_same(found["scheduler"], {"base_lrs": [5.0, 0.2], "betas": (0.9, 8.0)})
        assert found["own"].value == [1, 4]
        assert restore(tmp_path, backend, skip=["scheduler.base_lrs.1"])["scheduler"]["base_lrs"] == [0.1, None]
        assert "skip names" in message_of(CheckpointError, restore, tmp_path, backend, skip=["scheduler.base_lrs.2"])

    bound_run(1, job)


def test_a_key_of_like_that_was_not_saved_is_an_error_unless_it_is_skipped(tmp_path):
    def job(backend):
        save(tmp_path, {"train": {"step": 5}}, backend)
        like = {"train": {"step": 0, "tokens": 0}}
        found = message_of(CheckpointError, restore, tmp_path, backend, like=like)
        assert "'train.tokens', which is not in the checkpoint" in found and "`skip`" in found
        assert restore(tmp_path, backend, like=like, skip="train.tokens") == {"train": {"step": 5, "tokens": 0}}

    bound_run(2, job)
