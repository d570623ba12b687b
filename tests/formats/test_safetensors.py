"""Files that the safetensors library wrote, whole and in the ways they go wrong."""

import contextlib
import json
import os
import random

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, CheckpointNotFound, bind, load, make_mesh, restore_into
from fmesh._cli import main
from fmesh._tensors.dtypes import FILE_CODES

from compare import assert_same, data_files
from harness import bound_run, bytes_read, grid, message_of, put, same_on_all
from pretrained import INDEX, as_in_the_cache, write_folder
from runs import Net

FIRST, SECOND = (
    {"a.weight": grid(3, 2), "empty": grid(0, 2)},
    {"b": grid(5, dtype=torch.bfloat16), "n": torch.tensor(3)},
)
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


def assert_holds(source, expected):
    assert_same(dict(sorted(load(source).items())), dict(sorted(expected.items())))


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", FIRST, SECOND)


def test_a_file_or_a_folder_with_or_without_an_index_also_in_the_cache(folder, tmp_path):
    for source in (folder, as_in_the_cache(folder, tmp_path / "cache")):
        assert_holds(source, FIRST | SECOND)
        assert_holds(source / SHARDS[0], FIRST)
        (source / f"._{SHARDS[0]}").write_text("from macOS")
        (source / INDEX).unlink()
        assert_holds(source, FIRST | SECOND)


def test_a_folder_gives_what_from_pretrained_would_choose(folder):
    for name in ("consolidated.safetensors", "adapter_model.safetensors"):
        safetensors.torch.save_file({name: grid(1)}, folder / name)
    assert_holds(folder, FIRST | SECOND)
    assert_holds(write_folder(folder, {"single": grid(1)}), {"single": grid(1)})
    for name in (INDEX, "model.safetensors"):
        (folder / name).unlink()
    assert list(load(folder)) == ["adapter_model.safetensors"]
    (folder / "adapter_model.safetensors").unlink()
    assert "several sets of weights" in message_of(CheckpointError, load, folder)


def test_every_dtype_is_read_and_exported_as_safetensors_does(tmp_path):
    tensors = {name: (grid(2, 16, dtype=torch.uint8) % 2).view(getattr(torch, name)) for name in FILE_CODES}
    assert_holds(write_folder(tmp_path, tensors), tensors)
    fmesh.export(tmp_path, tmp_path / "out.safetensors")
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert_same({name: found[name] for name in tensors}, tensors)


def test_metadata_and_the_commands_take_them(folder, capsys):
    assert fmesh.metadata(folder)["b"] == fmesh.TensorInfo((5,), torch.bfloat16, None)
    assert main(["inspect", str(folder)]) == 0 and "safetensors, 4 tensors, 42 B" in capsys.readouterr().out
    assert main(["verify", str(folder)]) == 0 and "has no checksums" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_may_be_saved_again_by_an_editor(encoding, folder):
    (folder / INDEX).write_bytes((folder / INDEX).read_text().replace("\n", "\r\n").encode(encoding))
    assert_holds(folder, FIRST | SECOND)


def reindex(folder, **changes):
    places = json.loads((folder / INDEX).read_text())["weight_map"] | changes
    (folder / INDEX).write_text(json.dumps({"weight_map": {key: file for key, file in places.items() if file}}))


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda f: (f / SHARDS[1]).unlink(), f"{SHARDS[1]} is missing. {INDEX} lists"),
        (lambda f: [(f / name).unlink() for name in (INDEX, SHARDS[1])], "of 2 files it lacks number 2"),
        (lambda f: [(f / name).unlink() for name in SHARDS], "is missing"),
        (lambda f: reindex(f, b=SHARDS[0]), f"puts 'b' in {SHARDS[0]}, but that is in {SHARDS[1]}"),
        (lambda f: reindex(f, c=SHARDS[0]), "puts 'c' in .*, which lacks it"),
        (lambda f: reindex(f, b=None), "does not list 'b'"),
        (lambda f: (f / INDEX).write_text("{}"), "has no weight_map"),
        (lambda f: os.truncate(f / SHARDS[0], (f / SHARDS[0]).stat().st_size - 1), "is cut short"),
        (lambda f: os.truncate(f / SHARDS[0], 20), "is cut short"),
        (lambda f: os.truncate(f / SHARDS[0], 0), "is cut short"),
        (lambda f: os.truncate(f / SHARDS[0], 999), "bytes after its last tensor"),
        (lambda f: (f / SHARDS[0]).write_text(POINTER), "Git LFS pointer.*git lfs pull"),
        (lambda f: (f / SHARDS[0]).write_text("<!DOCTYPE html>"), "not a safetensors file.*DOCTYPE"),
        (lambda f: (f / SHARDS[0]).write_bytes((f / SHARDS[1]).read_bytes()), "so has another file"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(spoil, text, folder):
    spoil(folder)
    with pytest.raises(CheckpointDamaged, match=text):
        load(folder)


def test_what_is_no_source_is_named(folder, tmp_path):
    assert "Pass its directory" in message_of(CheckpointNotFound, load, folder / INDEX)
    for name in ("../model/" + SHARDS[1], str(folder / SHARDS[1])):
        reindex(folder, b=name, n=name)
        assert "reads nothing outside" in message_of(CheckpointError, load, folder)
    (old := tmp_path / "old").mkdir()
    torch.save(FIRST, old / "pytorch_model.bin")
    assert "only pytorch_model.bin, which are pickles" in message_of(CheckpointNotFound, load, old)
    assert_holds(torch.load(old / "pytorch_model.bin"), FIRST)
    fmesh.save(tmp_path / "ours", FIRST)
    assert "one rank's file" in message_of(CheckpointError, load, data_files(tmp_path / "ours")[0])


def test_a_changed_header_gives_an_error_of_ours_or_what_safetensors_reads(tmp_path):
    raw, file, draw = safetensors.torch.save(FIRST | SECOND), tmp_path / "w.safetensors", random.Random(0)
    end = 8 + int.from_bytes(raw[:8], "little")
    header, junk = (
        json.loads(raw[8:end]),
        [None, -1, 2**70, 1.0, True, "F32", "x", [], [2**40, 2**40], [[1]], {}, [0, 8]],
    )
    cases = [raw[:at] + bytes([draw.choice(b'09-"{}[],\xff\0')]) + raw[at + 1 :] for at in range(end) for _ in range(3)]
    edits = [header | {name: value} for name in ("b", "__metadata__") for value in junk]
    edits += [header | {"b": header["b"] | {field: value}} for field in header["b"] for value in junk]
    texts = [*(json.dumps(edit).encode() for edit in edits), b'{"a":' + b"[" * 10**5]
    refused = 0
    for case in [*cases, *(len(text).to_bytes(8, "little") + text + raw[end:] for text in texts)]:
        file.write_bytes(case)
        try:
            found = load(file)
        except CheckpointError:
            refused += 1
            continue
        with contextlib.suppress(safetensors.SafetensorError):  # It is stricter about what fmesh never looks at.
            assert_same(dict(sorted(found.items())), dict(sorted(safetensors.torch.load(case).items())))
    assert refused > len(cases) * 0.8


@pytest.mark.parametrize("absent", ["head.weight", "embed.weight"])
def test_a_tie_is_filled_from_whichever_name_was_saved(absent, tmp_path):
    state = {name: each.clone() for name, each in Net(1).state_dict().items() if name != absent}
    with torch.device("meta"):
        model = Net(0)
    for block in model.blocks:
        block.history = torch.zeros(0)
    restore_into(write_folder(tmp_path, state), model)
    assert_same(model.state_dict()[absent], Net(1).head.weight.detach())
    found = load(tmp_path, like=dict.fromkeys(["head.weight", "embed.weight"], torch.zeros(11, 6)))
    assert found["head.weight"] is found["embed.weight"] and found[absent].equal(model.head.weight)
    model.head.weight = nn.Parameter(torch.zeros(11, 6))
    assert f"{absent!r}, which is not in" in message_of(CheckpointError, restore_into, tmp_path, model)


def test_under_fsdp2_a_rank_reads_its_own_rows(tmp_path):
    weights = {f"{number}.weight": grid(999, 300).sin().bfloat16() + number for number in range(4)}
    write_folder(tmp_path, *({name: tensor} for name, tensor in weights.items()))

    def job(backend):
        mesh = make_mesh((4,), ("dp",))
        for dtype in (torch.bfloat16, torch.float32):
            model = nn.Sequential(*[nn.Linear(300, 999, False, "meta", dtype) for _ in weights])
            fully_shard(model, mesh=bind(mesh, backend).device_mesh)
            with bytes_read() as counts:
                restore_into(tmp_path, model, backend, cast=True)
            assert 4 * 249 * 600 <= sum(counts) < 4 * 250 * 600 * 1.1
            assert_same(
                model[3].weight.to_local().data, put(weights["3.weight"].to(dtype), mesh, backend, "dp").to_local()
            )

    bound_run(4, job)


def test_ranks_that_open_two_fine_tunes_of_one_model_are_refused(tmp_path):
    for rank in range(2):
        write_folder(tmp_path / str(rank), {"w": grid(4) + rank})
    texts = bound_run(
        2, lambda backend: message_of(CheckpointError, fmesh.restore, tmp_path / str(backend.rank), backend)
    )
    assert "the same checkpoint" in same_on_all(texts)


def test_variants_of_torchs_format(tmp_path):
    def job(backend):
        state = {"w": put(grid(5, 3), make_mesh((2,), ("x",)), backend, "x"), "whole": grid(2), "step": {"n": 3}}
        dcp.save(state, checkpoint_id=tmp_path / "apart", use_collectives=False)
        dcp.save(
            state | {"rank": grid(300_000) + backend.rank}, checkpoint_id=tmp_path / "differing", use_collectives=False
        )
        other = dcp.FileSystemWriter(tmp_path / "other", serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save(state, storage_writer=other)
        dcp.save(
            {"w": state["w"]}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "hf"), save_distributed=True)
        )

    bound_run(2, job)
    assert_same(load(tmp_path / "apart"), {"w": grid(5, 3), "whole": grid(2), "step": {"n": 3}})
    assert "'rank' differs between" in message_of(CheckpointError, load, tmp_path / "differing")
    assert "SerializationFormat.SAFETENSORS" in message_of(CheckpointError, load, tmp_path / "other")
    for source in (tmp_path / "hf", *(tmp_path / "hf").glob("*.safetensors")):
        assert "ranks' shards" in message_of(CheckpointError, load, source)
    assert "never deletes" in message_of(CheckpointError, fmesh.save, tmp_path / "apart", 1, overwrite=True)
    (tmp_path / "apart" / "__1.metadata").unlink()
    assert "__1.metadata is missing" in message_of(CheckpointDamaged, load, tmp_path / "apart")
