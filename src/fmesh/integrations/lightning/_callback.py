"""`ModelCheckpoint`. Lightning's class still decides when to save and what stays, and this one does the writing.

It overrides private methods of Lightning's. tests/real_stacks/lightning_trainer.py lists the private names that this
package relies on, and fails when they change.
"""

import os
import weakref
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks

from fmesh.integrations.lightning._folders import is_whole
from fmesh.integrations.lightning._run import TrainerRun, check_options


class ModelCheckpoint(callbacks.ModelCheckpoint):
    """Lightning's ModelCheckpoint, with the same arguments. It saves in the background, and gathers no shard.

    Each `.ckpt` is a folder with one commit, and none is removed before the next is whole. A Trainer that has this
    callback takes such a folder as `ckpt_path`, on any number of ranks, as well as what stock Lightning wrote.
    """

    _shared: TrainerRun | None = None

    @property
    def _run(self) -> TrainerRun:
        if self._shared is None:
            raise RuntimeError(
                "fmesh's ModelCheckpoint saves only while its Trainer runs. Use trainer.save_checkpoint."
            )
        return self._shared

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shared": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        check_options(trainer, self)
        if self._shared is None:
            run = TrainerRun(trainer)
            for each in {self, *trainer.checkpoint_callbacks}:
                if isinstance(each, ModelCheckpoint):
                    each._shared = run

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._run.place.on_train_start()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._run.folders.wait()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._shared is not None:
            try:
                super().on_exception(trainer, pl_module, exception)
            finally:
                self._leave(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._leave(trainer)

    def _leave(self, trainer: Trainer) -> None:
        """Lets go of the run, which the last callback to do so closes."""
        run, self._shared = self._shared, None
        if run is None:
            return
        others = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        if not any(each._shared is run for each in others):
            run.close()

    def file_exists(self, filepath: Any, trainer: Trainer) -> bool:
        """Whether a name is taken: also by a save that is still running, and not by what a killed one has left."""
        self._run.catch_up()
        path = os.fspath(filepath)
        return bool(trainer.strategy.broadcast(path in self._run.folders.promised or is_whole(path)))

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return set(filter(is_whole, super()._find_last_checkpoints(trainer)))

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        with trainer.profiler.profile("save_checkpoint"):
            self._run.save(filepath, weights_only=self.save_weights_only)
        self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, filepath
        for logger in trainer.loggers:
            if not logger.after_save_checkpoint.__module__.startswith("lightning."):
                self._run.folders.wait()  # A logger of the user's may read the checkpoint.
            if trainer.is_global_zero:
                logger.after_save_checkpoint(weakref.proxy(self))

    def _link_checkpoint(self, trainer: Trainer, filepath: str, linkpath: str) -> None:  # type: ignore[override, unused-ignore]
        if os.path.abspath(filepath) != os.path.abspath(linkpath):
            self._run.folders.link(filepath, linkpath)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._run.folders.doom(filepath)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, torch.Tensor]) -> None:
        super()._save_last_checkpoint(trainer, monitor_candidates)
        self._run.folders.remove_doomed()  # Lightning ends each round of saves here, and the link has now moved on.
