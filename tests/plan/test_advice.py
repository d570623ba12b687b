"""Errors advise `cast`, `partial` and `skip` only where that gives the right values."""

import pytest
import torch
from torch import nn

from fmesh import CheckpointError, PerRank, load, reshard, restore, restore_into, save, save_async

from compare import assert_same
from harness import bound_run, grid, message_of

WEIGHT = grid(2, 2) / 55
SCALE = WEIGHT.max() / 448
CODES = (WEIGHT / SCALE).to(torch.float8_e4m3fn)


def assert_points_to_the_recipe(call, *args, **options):
    text = message_of(CheckpointError, call, *args, **options)
    assert "docs/reference/pretrained.md" in text and not any(word in text for word in ("cast", "partial", "skip")), (
        text
    )


@pytest.mark.parametrize(
    ("codes", "scale"),
    [
        ("up.weight", "up.weight_scale_inv"),
        ("up.weight", "up.weight_scale"),
        ("up.weight", "up.scale"),
        ("up.weight", "up.qscale_weight"),
        ("up.weight", "up.scale_weight"),
        ("experts.gate_up_proj", "experts.gate_up_proj_scale_inv"),
        ("layer_scale.proj.weight", "layer_scale.proj.weight_scale"),
        ("x", "scale"),
    ],
)
def test_float8_codes_are_not_cast_without_their_scale(codes, scale, tmp_path):
    save(tmp_path, {codes: CODES, scale: SCALE})
    for options in ({}, {"cast": True}):
        assert_points_to_the_recipe(load, tmp_path, like={codes: torch.empty(2, 2)}, **options)


def test_no_call_parts_float8_codes_from_their_scale(tmp_path):
    def job(backend):
        tree = {"up.weight": CODES, "up.weight_scale_inv": SCALE}
        save(tmp_path, tree, backend)
        calls = [
            lambda like, **options: restore_into(tmp_path, like, backend, **options),
            lambda like, **options: restore_into(load(tmp_path, lazy=True), like, backend, **options),
            lambda like, **options: restore(tmp_path, backend, like=like, **options),
            lambda like, **options: reshard(tree, backend, like=like, donate=True, **options),
        ]
        for call in calls:
            wide, narrow = ({"up.weight": torch.zeros(2, 2, dtype=dtype)} for dtype in (torch.bfloat16, CODES.dtype))
            for options in (
                {},
                {"cast": True},
                {"cast": True, "partial": True},
                {"cast": True, "skip": "up.weight_scale_inv"},
            ):
                assert_points_to_the_recipe(call, wide, **options)
            for options in ({}, {"partial": True}):
                assert_points_to_the_recipe(call, narrow, **options)
            assert not wide["up.weight"].any()
            assert_same(call(narrow, skip="up.weight_scale_inv") or narrow, {"up.weight": CODES})
            both = {"up.weight": torch.zeros(2, 2), "up.weight_scale_inv": torch.zeros(())}
            assert_same(call(both, cast=True) or both, {"up.weight": CODES.float(), "up.weight_scale_inv": SCALE})

    bound_run(2, job)


def test_the_recipe_gives_the_weights_and_other_float8_is_cast_as_before(tmp_path):
    save(tmp_path / "scaled", {"weight": CODES, "weight_scale": SCALE})
    model, lazy = nn.Linear(2, 2, bias=False), load(tmp_path / "scaled", lazy=True)
    assert_points_to_the_recipe(restore_into, tmp_path / "scaled", model, cast=True, partial=True)
    assert_points_to_the_recipe(restore_into, {"weight": lazy["weight"].T}, model, cast=True)
    renamed = {"a": lazy["weight"], "b": lazy["weight_scale"]}
    assert load(renamed, like={"a": torch.empty(2, 2), "b": None}, cast=True)["a"].equal(CODES.float())
    restore_into({"weight": lazy["weight"].float() * lazy["weight_scale"]}, model)
    torch.testing.assert_close(model.weight.data, WEIGHT, rtol=0.07, atol=0)
    assert_same(load(tmp_path / "scaled", like={"weight": torch.empty_like(CODES)})["weight"], CODES)

    save(tmp_path / "plain", {"up.weight": CODES, "up.input_scale": SCALE, "logit_scale": SCALE, "down.scale": SCALE})
    assert load(tmp_path / "plain", like={"up.weight": torch.empty(2, 2)}, cast=True)["up.weight"].equal(CODES.float())
    save(tmp_path / "own", PerRank({"up": {"weight": CODES, "scale": SCALE}}))
    like = PerRank({"up": {"weight": torch.empty(2, 2)}})
    assert_points_to_the_recipe(load, tmp_path / "own", like=like, rank=0, cast=True)


def test_weights_are_not_cast_to_codes_beside_a_scale_that_stays(tmp_path):
    save(tmp_path, {"weight": WEIGHT})
    target = {"weight": torch.empty_like(CODES), "weight_scale": SCALE}
    for options in ({}, {"cast": True, "skip": "weight_scale"}):
        text = message_of(CheckpointError, restore_into, tmp_path, target, **options)
        assert "quantise them afterwards" in text and "cast" not in text


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_old_names_of_weight_norm_load_as_torch_loads_them(device, tmp_path):
    def make(norm, device="cpu"):
        return nn.Sequential(norm(nn.Linear(3, 2, device=device)))

    save(tmp_path, old := make(nn.utils.weight_norm))
    restore_into(tmp_path, new := make(nn.utils.parametrizations.weight_norm, device))
    assert new(grid(3)).equal(old(grid(3)))
    text = message_of(CheckpointError, restore_into, tmp_path, make(lambda layer: layer))
    assert "'0.weight_g' or '0.weight_v'" in text and "lazy tree" in text and "skip" not in text


def test_a_missing_weight_is_offered_only_what_fits(tmp_path):
    def text_for(saved):
        save(tmp_path, {"norm.bias": grid(1)} | saved, overwrite=True)
        return message_of(CheckpointError, restore_into, tmp_path, {"norm.bias": grid(1), "head.weight": grid(2, 2)})

    text = text_for({"heads.weight": grid(3, 3), "lm.head.weight": grid(2, 2)})
    assert "Did you mean 'lm.head.weight'?" in text and "skip" not in text
    text = text_for({"heads.weight": grid(3, 3)})
    assert "Did you mean" not in text and "lazy tree" in text and "If it is new" in text
    text = text_for({})
    assert "`skip`" in text and "lazy tree" not in text


def test_a_checkpointable_tensor_is_refused_by_name(tmp_path):
    def marked(tensor):
        vars(tensor).update(global_shape=(4,), global_offsets=((0,),), local_offsets=((0,),), local_sizes=((2,),))
        return tensor

    def job(backend):
        module = nn.ParameterDict({"w": marked(nn.Parameter(grid(2)))})
        save(tmp_path / "plain", {"w": grid(2)}, backend)
        for tree in ({"w": marked(grid(2))}, module):
            texts = [
                message_of(CheckpointError, save, tmp_path / "marked", tree, backend),
                message_of(CheckpointError, lambda tree=tree: save_async(tmp_path / "marked", tree, backend).result()),
                message_of(CheckpointError, reshard, tree, backend, like=None),
                message_of(CheckpointError, restore_into, tmp_path / "plain", tree, backend),
            ]
            assert all("CheckpointableTensor" in text and "'w'" in text for text in texts), texts

    bound_run(2, job)
