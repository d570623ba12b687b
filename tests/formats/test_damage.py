"""Damaged and hostile files give a CheckpointError that names them, and never wrong data."""

import concurrent.futures
import contextlib
import copy
import json
import os
import random
import shutil
import struct

import numpy as np
import pytest
import torch

import fmesh
from fmesh import CheckpointError, NamedSharding, P, PerRank, load, make_mesh, save
from fmesh._formats.native import data_file, manifest

from compare import assert_same, damage_last_array, data_files, split_file
from harness import bound_run, grid, put

MANIFEST = "fmesh-manifest.json"
ODD = [None, True, -1, 0, 1, 3, 2**31, 2**64, 1.5, "", "x", "../x", "float32", "deque", "<U9999999", [], [[]], {}, [-1]]


def write(path, shift=0):
    def job(backend):
        mesh = make_mesh((2,), ("x",))
        tree = {
            "w": put(grid(6, 4) + shift, mesh, backend, "x"),
            "plain": [grid(3), np.arange(2), b"ab", 0.5, {2: (1, None)}],
            "own": PerRank({"rng": grid(2) + backend.rank}, over=mesh),
            "mesh": mesh,
            f"rank {backend.rank}": torch.nn.Linear(1, 1).requires_grad_(False).state_dict(),
        }
        save(path, tree, backend)

    bound_run(2, job)
    return path


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write(tmp_path_factory.mktemp("original"))


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def body_of(path):
    return {key: value for key, value in json.loads((path / MANIFEST).read_text()).items() if key != "checksum"}


def forge(path, body):
    """Writes a manifest whose checksum is right, as an attacker or a faulty writer would."""
    (path / MANIFEST).write_text(json.dumps(body | {"checksum": manifest._checksum(body)}))


def forge_file(path, body, rank, header, data, original):
    """Writes a data file with this header, and with checksums that are right for the `original` header's arrays."""
    text = json.dumps(header).encode()
    head, table = struct.pack("<Q", len(text)) + text, []
    spans = [entry["data_offsets"] for name, entry in original.items() if name not in ("__metadata__", "@checksums")]
    for start, stop in spans:
        table.append(data_file._block_checksum(data[start:stop], data_file._file_seed(head), len(head) + start))
    data = data[: spans[-1][1]] + data_file._encode_table(table)
    data_files(path)[rank].write_bytes(head + data)
    record = [rank, len(head + data), data_file._header_checksum(head), len(head), 8 * len(table)]
    forge(path, body | {"files": [record if each[0] == rank else each for each in body["files"]]})


@pytest.mark.slow
def test_every_flipped_bit_is_found(path):
    rng, expected = random.Random(0), load(path)
    for file in [path / MANIFEST, *data_files(path)]:
        raw = file.read_bytes()
        for place in [*range(12), *range(len(raw) - 56, len(raw)), *rng.sample(range(len(raw)), 200)]:
            file.write_bytes(raw[:place] + bytes([raw[place] ^ 1 << rng.randrange(8)]) + raw[place + 1 :])
            with pytest.raises(CheckpointError, match=file.name):
                load(path)
        file.write_bytes(raw)
    assert_same(load(path), expected)


def test_a_partial_read_is_verified_and_names_the_tensor(tmp_path):
    save(tmp_path, {"model": {"w": grid(4, 1 << 16)}})
    (file,) = data_files(tmp_path)
    damage_last_array(file)
    mesh = make_mesh((4,), ("x",))
    assert load(tmp_path, like={"model": {"w": NamedSharding(mesh, P("x"))}}, rank=0)["model"]["w"].data.equal(
        grid(1, 1 << 16)
    )
    for spec in (P("x"), P(None, "x")):
        with pytest.raises(fmesh.CheckpointDamaged, match=rf"{file.name} is damaged: tensor 'model\.w'"):
            load(tmp_path, like={"model": {"w": NamedSharding(mesh, spec)}}, rank=3)


def test_a_cut_missing_swapped_or_foreign_file_is_named(path, tmp_path):
    first, second = data_files(path)
    raw = second.read_bytes()
    foreign = data_files(write(tmp_path / "other", shift=1))[1].read_bytes()
    for contents, text in [
        (raw[:-1], "cut short"),
        (b"", "cut short"),
        (raw + b"\0", "extended"),
        (first.read_bytes(), "replaced|swapped"),
        (foreign, "another checkpoint"),
        (None, "missing"),
    ]:
        second.unlink() if contents is None else second.write_bytes(contents)
        with pytest.raises(fmesh.CheckpointDamaged, match=f"tensor 'w'.*{second.name}.*({text})"):
            load(path, like={"w": torch.empty(6, 4)})
        with pytest.raises(fmesh.CheckpointDamaged, match=f"PerRank 'own'.*{second.name}.*({text})"):
            load(path)


def test_no_name_leads_outside_the_directory_but_a_link_to_a_file_may(path, tmp_path):
    body, file = body_of(path), data_files(path)[0]
    shutil.copytree(file.parent, tmp_path / file.parent.name)
    for generation in (f"../{file.parent.name}", str(tmp_path / file.parent.name)):
        forge(path, body | {"generation": generation})
        with pytest.raises(CheckpointError, match="bad data directory"):
            load(path)
    forge(path, body)
    file.unlink()
    file.symlink_to(tmp_path / file.parent.name / file.name)
    assert fmesh.verify(path) is None
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(CheckpointError, match="not a regular file"):
        load(path)


def test_sizes_are_checked_before_memory_is_allocated(path, monkeypatch):
    body = body_of(path)
    for form in body["tree"]["forms"]:
        if form.get("shape") == [3]:
            form["shape"] = [1 << 45]
    forge(path, body)
    sizes, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, **options: sizes.append(size) or empty(size, **options))
    with pytest.raises(CheckpointError, match="should hold F32 .35184372088832"):
        load(path)
    assert set(sizes) <= {1 << 20}


def test_a_newer_version_says_to_upgrade(path):
    (path / MANIFEST).write_text(json.dumps({"format": "fmesh-checkpoint", "version": manifest._VERSION + 1}))
    with pytest.raises(CheckpointError, match="upgrade fmesh"):
        load(path)


def test_the_manifests_limits(path):
    for text in ("[" * 1_000_000, '{"a":' * 1_000_000 + "1" + "}" * 1_000_000, "[[]," * 1_000_000):
        (path / MANIFEST).write_text(text)
        with pytest.raises(fmesh.CheckpointDamaged, match="nests too deeply"):
            load(path)
        with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
            assert "nests too deeply" in str(other_thread.submit(load, path).exception())
    os.truncate(path / MANIFEST, manifest.MAX_BYTES + 1)
    with pytest.raises(CheckpointError, match="above the limit of 268,435,456"):
        load(path)


def mutated(document, rng):
    document = copy.deepcopy(document)
    slots, stack = [], [document]
    while stack:
        node = stack.pop()
        for key in node if isinstance(node, dict) else range(len(node)):
            slots.append((node, key))
            stack += [node[key]] if isinstance(node[key], dict | list) else []
    (node, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
    action = rng.randrange(5)
    if action == 0:
        del node[key]
    else:
        node[key] = copy.deepcopy(other[other_key] if action == 1 else rng.choice(ODD))
    return document


def refusals(path):
    """How many of the ways to read refuse. Any other exception fails the test."""
    count = 0
    for read in (load, lambda path: load(path, rank=1), fmesh.metadata):
        count += 1
        with contextlib.suppress(CheckpointError):
            read(path)
            count -= 1
    return count


@pytest.mark.slow
def test_fuzzed_manifests_give_only_checkpoint_errors(path):
    rng, body, count = random.Random(1), body_of(path), 0
    for _ in range(1500):
        forge(path, mutated(body, rng))
        count += refusals(path)
    assert count > 3000


@pytest.mark.slow
def test_fuzzed_headers_give_only_checkpoint_errors(path):
    rng, body, (header, data), count = random.Random(2), body_of(path), split_file(data_files(path)[1]), 0
    own = json.loads(header["__metadata__"]["per_rank"])
    forge_file(path, body, 1, header, data, header)
    assert refusals(path) == 0
    for _ in range(500):
        inner = header["__metadata__"] | {"per_rank": json.dumps(mutated(own, rng))}
        for changed in (mutated(header, rng), header | {"__metadata__": inner}):
            forge_file(path, body, 1, changed, data, header)
            count += refusals(path)
    assert count > 1000
