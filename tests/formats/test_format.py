"""Format 2: it catches regular damage to regular data, is written front to back, and takes over from version 1."""

import json
import os
import random
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from fmesh import CheckpointDamaged, NamedSharding, P, load, make_mesh, save
from fmesh._cli import main

from compare import assert_same, bits, data_files, split_file
from harness import grid
from stored import FIXTURES, plain

SIDE = 384  # As float32, two blocks and a part.
TENSORS = {
    "identity": lambda: torch.eye(SIDE),
    "wide identity": lambda: torch.eye(1024),
    "one-hot": lambda: torch.nn.functional.one_hot(torch.arange(SIDE) * 7 % 256, 256),
    "causal mask": lambda: torch.ones(2 * SIDE, 2 * SIDE, dtype=torch.bool).tril(),
    "additive mask": lambda: torch.full((SIDE, SIDE), -torch.inf).triu(1),
    "ones": lambda: torch.ones(SIDE, SIDE, dtype=torch.bfloat16),
    "zeros": lambda: torch.zeros(SIDE, SIDE),
    "float64 twos": lambda: torch.full((SIDE, 256), 2.0, dtype=torch.float64),
    "float64 noise": lambda: torch.randn(SIDE, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0)),
    "float64 range": lambda: grid(SIDE, 256, dtype=torch.float64),
}


def swap(unit):
    def damage(data, width, rng):
        first, second = (slice(at * unit, (at + 1) * unit) for at in rng.sample(range(len(data) // unit), 2))
        data[first], data[second] = data[second].copy(), data[first].copy()

    return damage


def some_range(data, rng):
    length = rng.choice([512, 4096, 16 << 10, 64 << 10, 256 << 10, len(data)])
    start = rng.randrange(0, max(len(data) - length, 0) + 1, rng.choice([512, 4096, 256 << 10]))
    return data[start : start + length]


def zero(data, width, rng):
    some_range(data, rng)[:] = 0


def negate(data, width, rng):
    some_range(data, rng)[width - 1 :: width] ^= 0x80


def stick(data, width, rng):
    stride, bit = rng.choice([8, 64, 512, 4096]), rng.choice([63, 63, 31, 0, rng.randrange(64)])
    column = some_range(data, rng)[bit // 8 :: stride]
    column[:] = column | 1 << bit % 8 if rng.random() < 0.5 else column & (255 ^ 1 << bit % 8)


DAMAGE = [swap(512), swap(4096), swap(64 << 10), zero, negate, stick]


@pytest.mark.parametrize("name", TENSORS)
def test_no_structured_damage_passes(name, tmp_path):
    tensor, rng, tried = TENSORS[name](), random.Random(name), 0
    save(tmp_path, tensor)
    (file,), like = data_files(tmp_path), torch.empty_like(tensor)
    start, original = file.stat().st_size - len(split_file(file)[1]), np.array(bits(tensor), np.uint8)
    with open(file, "r+b", buffering=0) as opened:
        for damage in DAMAGE * 50:
            damage(data := original.copy(), tensor.itemsize, rng)
            if not np.array_equal(data, original):
                tried += 1
                os.pwrite(opened.fileno(), data.tobytes(), start)
                with pytest.raises(CheckpointDamaged, match="fails its checksum"):
                    load(tmp_path, like=like)
        os.pwrite(opened.fileno(), original.tobytes(), start)
    assert tried >= 50 and load(tmp_path).equal(tensor)


def test_a_block_does_not_pass_in_another_place_or_file_even_with_its_checksum(tmp_path):
    for name, shift in (("a", 0), ("b", 1)):
        save(tmp_path / name, grid(2, 1 << 16) + shift)
    (file,), (other,) = data_files(tmp_path / "a"), data_files(tmp_path / "b")
    raw, block = file.read_bytes(), 256 << 10
    head, first, second, sums = raw[:4096], raw[4096:][:block], raw[4096 + block :][:block], raw[-16:]
    for forged in (
        head + second + first + sums[8:] + sums[:8],
        head + other.read_bytes()[4096:],
        head + bytes(len(raw) - 4096),
    ):
        file.write_bytes(forged)
        with pytest.raises(CheckpointDamaged, match="fails its checksum"):
            load(tmp_path / "a")


def test_a_data_file_is_written_once_from_front_to_back(tmp_path):
    written, write = {}, os.write

    def appending(descriptor, data):
        so_far = written.setdefault(os.fstat(descriptor).st_ino, bytearray())
        assert os.lseek(descriptor, 0, os.SEEK_CUR) == len(so_far)
        so_far += data
        return write(descriptor, data)

    with mock.patch.object(os, "write", appending):
        save(tmp_path, [grid(700, 1000), grid(3), b"x"])
    (file,) = data_files(tmp_path)
    assert written[file.stat().st_ino] == file.read_bytes() and list(split_file(file)[0])[-1] == "@checksums"


@pytest.mark.parametrize("seed", range(12))
def test_any_box_of_an_array_of_many_blocks_comes_back(seed, tmp_path):
    rng = random.Random(seed)
    shape = rng.choice([(3_000_001,), (1500, 2003), (3, 1_000_003), (7, 300, 1001), (2, 2, 700_001)])
    whole = torch.randint(100, shape, dtype=rng.choice([torch.uint8, torch.int16, torch.float64]))
    save(tmp_path, whole)
    mesh, dims = make_mesh((3, 2), ("a", "b")), [rng.randrange(len(shape)) for _ in "ab"]
    sharding = NamedSharding(
        mesh, P(*[[a for a, at in zip("ab", dims, strict=True) if at == dim] for dim in range(len(shape))])
    )
    for rank in range(6):
        assert load(tmp_path, like=sharding, rank=rank).data.equal(whole[sharding.indices(shape, rank)])
    assert load(tmp_path).equal(whole)


def version_of(path):
    return json.loads((path / "fmesh-manifest.json").read_text())["version"]


def test_version_1_is_called_weaker_and_saving_again_upgrades_it(tmp_path, capsys):
    path = shutil.copytree(FIXTURES / "version-1" / "checkpoint", tmp_path / "c")
    assert main(["verify", str(path)]) == 0
    said = capsys.readouterr().out
    assert "is intact" in said and "checksum is weaker" in said and "Saving it again upgrades it" in said
    save(path, load(path)["plain"], overwrite=True)
    assert version_of(path) == 2 and len(data_files(path)) == 1 and len(os.listdir(path)) == 2
    assert_same(load(path), plain())
    assert main(["verify", str(path)]) == 0 and capsys.readouterr().out == f"{path} is intact.\n"


def test_version_1_still_finds_flipped_bits(tmp_path):
    path, rng = shutil.copytree(FIXTURES / "version-1" / "checkpoint", tmp_path / "c"), random.Random(0)
    for file in data_files(path):
        raw = file.read_bytes()
        for place in [*range(9), len(raw) - 1, *rng.sample(range(len(raw)), 15)]:
            file.write_bytes(raw[:place] + bytes([raw[place] ^ 1 << rng.randrange(8)]) + raw[place + 1 :])
            with pytest.raises(CheckpointDamaged, match=file.name):
                load(path)
        file.write_bytes(raw)


def test_new_data_is_as_private_as_the_checkpoint_that_it_replaces(tmp_path):
    save(tmp_path, b"old")
    (tmp_path / "fmesh-manifest.json").chmod(0o600)
    save(tmp_path, b"new", overwrite=True)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.rglob("*") if file.is_file()] == [0o600] * 2
