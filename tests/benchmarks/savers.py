"""fmesh and its peers, each as a way to save a flat tree and to read it back into a target's own memory.

Each peer has the fastest settings that run without a GPU. It is imported only when it is set up, in a process of its
own. What `Saver` says of checksums and fsync holds for these settings, in torch_checkpointing 0.1.1, Orbax 0.12,
safetensors 0.8 and torch 2.13.
"""

import functools
import os
from collections.abc import Callable

import attrs
import torch
import torch.distributed as dist
import xxhash

import fmesh

BLOCK = 256 << 10


@attrs.frozen
class Saver:
    name: str
    set_up: Callable
    """It takes a Backend or None, and returns `save(path, tree)` and `restore(path, target)`."""
    checksums: bool
    """Whether a restore notices a changed byte of a tensor."""
    fsyncs: bool


def _fmesh(backend):
    return (
        lambda path, tree: fmesh.save(path, tree, backend),
        lambda path, target: fmesh.restore_into(path, target, backend),
    )


def _bare(backend):
    """The system calls and the checksums alone. Nothing describes the tensors, and the checksums stay in memory."""
    digests = {}

    def blocks(tree):
        for tensor in tree.values():
            data = memoryview(tensor.numpy()).cast("B")
            yield from (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))

    def save(path, tree):
        digests[path] = []
        with open(path, "wb", buffering=0) as file:
            for block in blocks(tree):
                digests[path].append(xxhash.xxh3_64_intdigest(block))
                file.write(block)
            os.fsync(file.fileno())

    def restore(path, target):
        with open(path, "rb", buffering=0) as file:
            for block, digest in zip(blocks(target), digests[path], strict=True):
                file.readinto(block)
                assert xxhash.xxh3_64_intdigest(block) == digest

    return save, restore


def _shards(backend, path, tree):
    """For a library that knows no DTensors: a path of this rank's own, and its shards as plain tensors."""
    if backend is None:
        return path, tree
    return path.with_suffix(f".{backend.rank}"), {name: tensor._local_tensor for name, tensor in tree.items()}


def _safetensors(backend):
    from safetensors.torch import load_file, save_file

    def save(path, tree):
        path, tree = _shards(backend, path, tree)
        save_file(tree, path)

    def restore(path, target):
        path, target = _shards(backend, path, target)
        for name, tensor in load_file(path).items():
            target[name].copy_(tensor)

    return save, restore


def _orbax(backend):
    """Orbax is faster with numpy's arrays than with JAX's, and without compression. TensorStore does its fsyncs."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def save(path, tree):
        path, tree = _shards(backend, path, tree)
        checkpointer.save(path, {name: tensor.numpy() for name, tensor in tree.items()})

    def restore(path, target):
        path, target = _shards(backend, path, target)
        for name, array in checkpointer.restore(path).items():
            target[name].numpy()[...] = array

    return save, restore


def _torch_checkpointing(backend, *, reshardable):
    """torchtitan declares a resharder. Without one no layout is stored, so only the same ranks and mesh can restore."""
    import torch_checkpointing as peer
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    def gather(self, data, process_group=None):
        dist.all_gather_object(found := [None] * dist.get_world_size(), data)
        return dict(enumerate(found))

    peer.DefaultMetadataManager._all_gather_pickled_data = gather  # Its own does the same through a GPU.
    torch.serialization.set_crc32_options(False)  # `torch.load` never checks what `torch.save` computes.
    manager = peer.CheckpointManager.Config(
        default=peer.ItemSpec(resharder=DefaultResharder() if reshardable else None),
        save=peer.SyncCheckpointSaverConfig(),
        storage_config=LocalFileSystemStorageConfig(use_direct_io=False),  # Its unaligned writes fail with that.
    ).build()
    return (
        lambda path, tree: manager.save(str(path), {"model": tree}),
        lambda path, target: manager.load(path, {"model": target}),
    )


def _dcp(backend):
    import torch.distributed.checkpoint as dcp

    torch.serialization.set_crc32_options(False)
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    return (
        lambda path, tree: dcp.save(tree, checkpoint_id=path, planner=planner),
        lambda path, target: dcp.load(target, checkpoint_id=path),
    )


FMESH = Saver("fmesh", _fmesh, checksums=True, fsyncs=True)
BARE = Saver("bare blocks", _bare, checksums=True, fsyncs=True)
SAFETENSORS = Saver("safetensors", _safetensors, checksums=False, fsyncs=False)
ORBAX = Saver("Orbax", _orbax, checksums=False, fsyncs=True)
TORCH_CHECKPOINTING = Saver(
    "torch_checkpointing", functools.partial(_torch_checkpointing, reshardable=True), checksums=False, fsyncs=False
)
WITHOUT_RESHARDER = Saver(
    "torch_checkpointing, no resharder",
    functools.partial(_torch_checkpointing, reshardable=False),
    checksums=False,
    fsyncs=False,
)
DCP = Saver("DCP", _dcp, checksums=False, fsyncs=True)
