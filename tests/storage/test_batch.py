"""Merged and parallel reads, against slices of the files' bytes."""

import os
import random
import threading
import time
from unittest import mock

import attrs
import pytest
import torch

import fmesh
from fmesh import CheckpointDamaged
from fmesh._storage.batch import plain_buffer, read_spans, read_whole
from fmesh._storage.interface import ReadLimits
from fmesh._storage.spans import File, Range, merge_spans

from bucket import Bucket

LIMITS = ReadLimits(gap=100, request=3000, parallel=4, buffer=1024, budget=2048)


def files_in(bucket, count, size=10_000):
    for number in range(count):
        bucket.objects[f"run/{number}"] = random.Random(number).randbytes(size), 0
    return [File(bucket, str(number), size) for number in range(count)]


@pytest.mark.parametrize("seed", range(40))
def test_every_span_arrives_once_with_its_bytes_and_within_the_limits(seed):
    rng, bucket, spans = random.Random(seed), Bucket(), []
    for file in files_in(bucket, 3):
        for _ in range(rng.randrange(40)):
            length = rng.choice([1, 7, 64, 300, 1000])
            into = memoryview(bytearray(length)) if rng.random() < 0.5 else None
            spans.append(Range(file, rng.randrange(file.size - length + 1), length, into))
    rng.shuffle(spans)
    found, allocated = [], []

    def allocate(size):
        allocated.append(size)
        return plain_buffer(size)

    read_spans(spans, LIMITS, lambda index, data: found.append((index, bytes(data))), allocate=allocate)
    expected = [bucket.objects[f"run/{span.file.name}"][0][span.offset :][: span.length] for span in spans]
    assert sorted(found) == list(enumerate(expected))
    assert all(span.into is None or span.into == data for span, data in zip(spans, expected, strict=True))
    assert sum(allocated) <= LIMITS.budget and all(length <= LIMITS.request for _, _, length in bucket.reads)


def test_near_ranges_are_merged_and_far_ones_are_not():
    (file,) = files_in(Bucket(), 1)
    spans = [Range(file, offset, 10) for offset in (110, 0, 221, 5)]
    found = [(each.start, each.stop, each.spans) for each in merge_spans(spans, LIMITS)]
    assert found == [(0, 120, [1, 0]), (221, 231, [2]), (5, 15, [3])]


def test_a_span_beyond_the_budget_is_read_alone():
    bucket, running, most = Bucket(), [], []
    spans, read = [Range(file, 0, 5000) for file in files_in(bucket, 4)], bucket.read

    def watched(*args):
        running.append(args)
        most.append(len(running))
        return read(*args)

    bucket.read = watched
    read_spans(spans, LIMITS, lambda index, data: running.pop())
    assert most == [1] * 4


def test_reads_wait_side_by_side_and_leave_no_thread():
    bucket, together, threads = Bucket(), threading.Barrier(4, timeout=30), threading.active_count()
    spans, read = [Range(file, 0, 9, memoryview(bytearray(9))) for file in files_in(bucket, 8)], bucket.read
    bucket.read = lambda *args: together.wait() * 0 + read(*args)
    read_spans(spans, LIMITS, lambda index, data: None)
    assert len(bucket.reads) == 8 and threading.active_count() == threads


def test_without_threads_it_reads_all_the_same(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    found = []
    read_spans([Range(file, 0, 9) for file in files_in(Bucket(), 3)], LIMITS, lambda index, data: found.append(index))
    assert found == [0, 1, 2]


def test_a_failure_is_reported_for_its_own_spans():
    good, missing, short = files_in(bucket := Bucket(), 3)
    del bucket.objects["run/1"]
    spans, outcomes = [Range(file, 0, 9) for file in (good, missing, attrs.evolve(short, size=10_001))], {}
    read_spans(spans, LIMITS, lambda index, data: outcomes.update({index: len(data)}), outcomes.__setitem__)
    assert outcomes[0] == 9 and "1 is missing" in str(outcomes[1]) and "cut short" in str(outcomes[2])
    with pytest.raises(CheckpointDamaged, match="is missing"):
        read_spans(spans, LIMITS, lambda index, data: None)


@pytest.mark.parametrize("replacement", [b"new", b"new and longer"])
def test_a_file_that_is_replaced_while_it_is_fetched_comes_whole(replacement):
    bucket = Bucket(objects={"run/file": (replacement, 0)})
    bucket.size = lambda name: len(b"the old")
    assert read_whole(bucket, "file", 100) == replacement


def test_a_directory_reads_in_parallel_once_a_read_has_had_to_wait(tmp_path):
    fmesh.save(tmp_path, [torch.ones(3 << 20)] + [torch.zeros(3 << 20) for _ in range(3)])
    threads, preadv = set(), os.preadv

    def slow(*args):
        threads.add(threading.current_thread())
        time.sleep(0.05)
        return preadv(*args)

    with mock.patch.object(os, "preadv", slow):
        assert [tensor.sum() for tensor in fmesh.load(tmp_path)] == [3 << 20, 0, 0, 0]
    assert len(threads - {threading.current_thread()}) >= 3
