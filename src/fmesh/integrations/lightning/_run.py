"""`TrainerRun`: what the ModelCheckpoints of a Trainer share during one `fit`, `validate`, `test` or `predict`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import attrs
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import fmesh
from fmesh.integrations._training_state import buffers_of
from fmesh.integrations.lightning._contents import OPTIMIZERS, RANKS, WEIGHTS, WORLD_SIZE, Checkpoint, as_tree, read
from fmesh.integrations.lightning._folders import Folders, is_ours, is_whole
from fmesh.integrations.lightning._place import DataPlace, Progress, wrapped

_STOCK = "Use Lightning's own ModelCheckpoint"


def _unfollowed(trainer: Trainer, callback: ModelCheckpoint) -> Iterator[str]:
    strategy = trainer.strategy
    is_known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy)
    if not is_known or isinstance(strategy, DeepSpeedStrategy):
        yield f"{type(strategy).__name__}, whose shards are no DTensors. {_STOCK}, or ModelParallelStrategy for FSDP2"
    elif type(strategy.checkpoint_io) is not TorchCheckpointIO:
        yield f"the plugin {type(strategy.checkpoint_io).__name__}, since fmesh writes the files. Remove the plugin"
    if strategy.root_device.type not in ("cpu", "cuda"):
        yield f"the device {strategy.root_device.type!r}, which is neither the CPU nor CUDA. {_STOCK}"
    if not getattr(strategy, "_save_distributed_checkpoint", True):
        yield "save_distributed_checkpoint=False, since each rank writes its shards. Leave it out, and use to_file"
    if "://" in str(callback.dirpath):
        yield f"the dirpath {callback.dirpath}, which is a URL. Pass a directory"
    if callback.save_on_exception and trainer.world_size > 1:
        yield (
            "save_on_exception on several ranks, since a save needs them all and an exception may stop only one. "
            f"Use the callback {OnExceptionCheckpoint.__name__}"
        )
    for logger in trainer.loggers:
        if getattr(logger, "_log_model", False):
            yield f"log_model of {type(logger).__name__}, which uploads files. Turn it off, and see to_file"


def check_options(trainer: Trainer, callback: ModelCheckpoint) -> None:
    """Raises a ValueError that names every option which cannot be followed."""
    if found := list(_unfollowed(trainer, callback)):
        raise ValueError(" ".join(f"fmesh's ModelCheckpoint cannot follow {each}." for each in found))


def _loop_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the dict in which Lightning keeps the states of the training loaders."""
    state: dict[str, Any] = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return state


class TrainerRun:
    """Saves a Trainer's state, and teaches its strategy to load that. Making one is collective."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_fitting = trainer.state.fn == "fit"
        self._backend = fmesh.Backend(trainer.strategy.root_device.type) if trainer.world_size > 1 else None
        self._step: int | None = None
        self.folders = Folders(self._backend)
        self.place = DataPlace(trainer)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.folders.close)
        for hook in [wrapped(trainer.strategy, "load_checkpoint", self._load), *self.place.hooks()]:
            self._cleanup.enter_context(hook)

    def close(self) -> None:
        """Waits for the saves, and leaves the Trainer as it was. Closing twice is harmless."""
        self._cleanup.close()

    @property
    def _datamodule_key(self) -> str:
        return type(self._trainer.datamodule).__qualname__  # type: ignore[attr-defined, unused-ignore]

    def catch_up(self) -> None:
        """Waits for the work of earlier steps, so that their copies are freed and their files can be looked at."""
        if self._step != self._trainer.global_step:
            self._step = self._trainer.global_step
            self.folders.wait()

    def save(self, path: str, *, weights_only: bool) -> None:
        trainer = self._trainer
        self.catch_up()
        # A name may have a score in it that differs between ranks.
        own_view = path, Folders.folder_for(path), self.folders.may_overwrite(path)
        path, folder, overwrite = trainer.strategy.broadcast(own_view)
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only)
        progress = self.place.progress(_loop_state(checkpoint).get("combined_loader", []))
        own = {"progress": attrs.asdict(progress, recurse=False), "datamodule": checkpoint.get(self._datamodule_key)}
        tree = as_tree(checkpoint, own, is_first_rank=trainer.is_global_zero)
        tree[WORLD_SIZE] = trainer.world_size
        self.folders.save(path, folder, tree, buffers_of(trainer.lightning_module, WEIGHTS), overwrite=overwrite)

    def _load(self, load_stock: Callable[..., Checkpoint], path: Any, *args: Any, **options: Any) -> Checkpoint:
        trainer = self._trainer
        self.folders.wait()
        folder, is_readable = trainer.strategy.broadcast((os.fspath(path), is_ours(path)))
        if not is_readable:
            if os.path.isdir(folder) and not is_whole(folder):
                raise fmesh.CheckpointNotFound(
                    f"{folder} holds no whole checkpoint, as when its save was killed. Resume the one before. With "
                    "save_last, ckpt_path='last' finds it."
                )
            return load_stock(path, *args, **options)
        if isinstance(trainer.strategy, ModelParallelStrategy):  # It expects the model and the optimizers to be filled.
            checkpoint = read(folder, without=(WEIGHTS, OPTIMIZERS))
            self._fill_shards(folder)
        else:
            checkpoint = read(folder, without=() if self._is_fitting else (OPTIMIZERS,))
        if self._is_fitting:
            self._take_own_part(folder, checkpoint)
        return checkpoint

    def _fill_shards(self, folder: str) -> None:
        module = self._trainer.lightning_module
        target: dict[str, Any] = {WEIGHTS: module}
        if self._is_fitting:
            target[OPTIMIZERS] = list(self._trainer.optimizers)
        saved = fmesh.metadata(folder)
        skip: list[Any] = [(key,) for key in saved if key not in target]
        if not module.strict_loading:
            names = get_model_state_dict(module).keys() ^ saved[WEIGHTS].keys()
            skip += [(WEIGHTS, name) for name in sorted(names)]
        fmesh.restore_into(folder, target, self._backend, skip=skip)

    def _take_own_part(self, folder: str, checkpoint: Checkpoint) -> None:
        """Puts this rank's own states in the place of the first rank's, which Lightning would give to all."""
        ranks = fmesh.load(folder, like={WORLD_SIZE: 0})[WORLD_SIZE]
        like = {RANKS: fmesh.PerRank[Any](None)}
        own = fmesh.load(folder, like=like, rank=self._trainer.global_rank % ranks)[RANKS].value
        progress = Progress(**own["progress"])
        self.place.resume_from(folder, progress)
        if self.place.is_divided_otherwise(progress):
            _loop_state(checkpoint).pop("combined_loader", None)  # The epoch has ended, or that was refused above.
            return
        if progress.loader_states:
            _loop_state(checkpoint)["combined_loader"] = progress.loader_states
        if own["datamodule"] is not None and self._datamodule_key in checkpoint:
            checkpoint[self._datamodule_key] = own["datamodule"]
