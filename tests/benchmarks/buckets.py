"""Checkpoints in a bucket on four real gloo ranks, beside torch's distributed checkpoint on s3fs and s3torchconnector.

It needs those two, and SeaweedFS, whose program WEED names. CPU time is the ranks' alone, without the server's.
"""

import itertools
import os
import tempfile
from pathlib import Path

import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig
from s3torchconnector._s3client import S3Client
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import fmesh

from checkpoints import LARGE, SMALL, over_ranks, reading, state
from measure import best, duration, heading, row

# isort: split
import s3
from harness import bound_run

BUCKET = "benchmark"


def on_loopback(cls, url):
    """s3torchconnector's readers and writers take no endpoint, but their client does."""
    made, config = cls("us-east-1", url), S3ClientConfig(force_path_style=True)
    made.fs._client = S3Client("us-east-1", endpoint=os.environ["AWS_ENDPOINT_URL"], s3client_config=config)
    return made


def compare(backend, name, shapes, rounds):
    tree, like, numbers, last = state(backend, shapes), state(backend, shapes, scale=0), itertools.count(), {}
    saves = [
        lambda url: fmesh.save(url, tree, backend),
        lambda url: dcp.save(tree, storage_writer=FsspecWriter(url)),
        lambda url: dcp.save(tree, storage_writer=on_loopback(S3StorageWriter, url)),
    ]
    reads = [
        lambda: fmesh.restore(last[0], backend, like=like, donate=True),
        lambda: dcp.load(like, storage_reader=FsspecReader(last[1])),
        lambda: dcp.load(like, storage_reader=on_loopback(S3StorageReader, last[2])),
    ]

    def saving(side):
        last[side] = f"s3://{BUCKET}/{name}/{side}/{next(numbers) // 3}"
        return over_ranks(lambda: saves[side](last[side]))[0]

    saved = best([lambda side=side: saving(side) for side in range(3)], rounds)
    return saved, best([reading(read, like, tree) for read in reads], rounds), last[0]


if __name__ == "__main__":
    with s3.server(BUCKET) as port, tempfile.TemporaryDirectory() as folder:
        os.environ.update(s3.environment(port))
        heading("Work, CPU time", "fmesh", "DCP on s3fs", "Speed-up", "DCP on s3torchconnector", "Speed-up")
        for title, shapes, rounds in (("2,000 small DTensors", SMALL[:2000], 2), ("400 MB", LARGE, 3)):
            *times, url = bound_run(4, lambda backend, s=shapes, r=rounds: compare(backend, len(s), s, r), limit=900)[0]
            for verb, (ours, *peers) in zip(("save", "restore"), times, strict=True):
                cells = [cell for peer in peers for cell in (duration(peer), f"{peer / ours:.1f}x")]
                row(f"{title}: {verb}", duration(ours), *cells)
        with s3.Proxy(port, Path(folder) / "log") as proxy:
            bound_run(4, lambda backend: bool(fmesh.restore(url, backend, like=state(backend, LARGE), donate=True)))
            log = proxy.take_log()
            bound_run(4, lambda backend: fmesh.save(f"{url}-counted", state(backend, LARGE), backend))
        saving = proxy.take_log()
        fetched = sum(each[3] for each in log) / 4e8
        print(f"\nThat restore makes {len(log)} requests, and fetches {fetched:.4f}x its bytes.")
        parts, sent = sum("partNumber" in each[1] for each in saving), sum(each[2] for each in saving) / 4e8
        print(f"Its save makes {len(saving)} requests, of which {parts} are parts, and sends {sent:.4f}x its bytes.")
