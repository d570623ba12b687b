"""torchtitan 0.3's Trainer with its meshes from fmesh, and its checkpoints in a Series, with the usual arguments:

torchrun --nproc-per-node 8 examples/titan.py --module llama3 --config llama3_debugmodel --checkpoint.enable

Steps go to a folder beside `checkpoint.folder`, with "-fmesh" added to its name, since stock torchtitan would prune
them in its own. A run goes on from the latest step in either folder, under any layout.
"""

import dataclasses
import os
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torchtitan.components.checkpointer import BaseCheckpointManager, CheckpointManager
from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims
from torchtitan.tools.logging import init_logger, logger
from torchtitan.trainer import Trainer

import fmesh

FOLLOWED = {
    "enable",
    "folder",
    "interval",
    "enable_first_step_checkpoint",
    "keep_latest_k",
    "exclude_from_loading",
    "load_only",
}
WITHOUT_EFFECT = {"async_mode", "last_save_model_only"}  # Every step is saved whole, in the background.


class FmeshDims(ParallelDims):
    """torchtitan's views of the world, for `spmd_backend="partial_dtensor"`."""

    backend: fmesh.Backend

    def build_mesh(self) -> DeviceMesh:
        world = fmesh.make_mesh((self.world_size,), ("world",))
        data = world.unflatten("world", (self.pp, -1, self.cp, self.tp), ("pp", "batch", "cp", "tp"))
        dense = world.unflatten(
            "world", (self.pp, self.dp_replicate, -1, self.tp), ("pp", "dp_replicate", "fsdp", "tp")
        )
        sparse = world.unflatten(
            "world", (self.pp, self.dp_replicate, -1, self.ep), ("pp", "dp_replicate", "efsdp", "ep")
        )
        loss = data["batch", "cp"].flatten(name="loss")
        views = fmesh.bind({"world": world, "data": data, "dense": dense, "sparse": sparse, "loss": loss}, self.backend)

        self._global_meshes = {name: view.device_mesh for name, view in views.items()}
        self._single_axis_meshes = {
            axis: view[axis].device_mesh for view in views.values() for axis in view.shape if axis != "world"
        }
        self._world_mesh = views["world"].device_mesh
        return self._world_mesh


class Checkpointer(BaseCheckpointManager):
    """The Trainer builds it in the place of torchtitan's CheckpointManager."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        def refuse_the_rest(self) -> None:
            allowed = FOLLOWED | WITHOUT_EFFECT
            if not self.last_save_model_only:  # Then torchtitan ignores the dtype too.
                allowed.add("export_dtype")
            for name, default in dataclasses.asdict(type(self)()).items():
                if self.enable and name not in allowed and getattr(self, name) != default:
                    raise ValueError(f"this example does not follow checkpoint.{name}. Leave it at its default.")

    def __init__(self, config: Config, *, states: dict[str, Any], base_folder: str, **unused: Any) -> None:
        trainer: FmeshTrainer = states["train_state"]
        self.config, self.enable, self.save_future, self.backend = config, config.enable, None, trainer.backend
        root = config.folder if "://" in config.folder else os.path.join(base_folder, config.folder)
        self.stock_series = fmesh.Series(root)
        self.series = fmesh.Series(f"{root.rstrip('/')}-fmesh", keep=fmesh.Keep(last=config.keep_latest_k or None))
        self.run = {
            "model": fmesh.merged(*trainer.model_parts),
            "optimizer": trainer.optimizers,
            "lr_scheduler": trainer.lr_schedulers,
            "dataloader": trainer.dataloader,
            "train_state": trainer,
        }

    def _load(self, step: int = -1) -> bool:
        found = [saved for series in (self.series, self.stock_series) if (saved := series.latest(self.backend))]
        if not found:
            return False
        saved = max(found, key=lambda each: each.step)
        source: Any = saved.path
        if saved.time is None:  # torch's format has none. Stock torchtitan puts the model's tensors at the root.
            weights = fmesh.load(saved.path, lazy=True)
            source = {key: weights.pop(key) for key in self.run if key in weights} | {"model": weights}
        if saved.step == 0:  # A seed checkpoint, which has only the model.
            fmesh.restore_into(source, {"model": self.run["model"]}, self.backend)
        else:
            fmesh.restore_into(source, self.run, self.backend, skip=self.config.exclude_from_loading)
        logger.info(f"Restored {saved.path}")
        return True

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        is_first = curr_step == 1 and self.config.enable_first_step_checkpoint
        if self.config.load_only or not (is_first or last_step or curr_step % self.config.interval == 0):
            return False
        # The stages of a pipeline seed their loaders apart, though they read the same data.
        self.save_future = self.series.save_async(
            curr_step, self.run, self.backend, on_mismatch={"dataloader": "first"}
        )
        return True

    def _maybe_wait_for_staging(self) -> None:
        """`save_async` has its copy when it returns."""

    def _wait_for_saving(self) -> None:
        self.save_future.result()
        self.save_future = None

    def _close(self) -> None:
        """Closing the Backend waits for the last save."""


class FmeshTrainer(Trainer):
    def __init__(self, config: Trainer.Config) -> None:
        checkpoint = Checkpointer.Config(**dataclasses.asdict(config.checkpoint))
        checkpoint.refuse_the_rest()
        parallelism = dataclasses.replace(config.parallelism, spmd_backend="partial_dtensor")
        super().__init__(dataclasses.replace(config, parallelism=parallelism, checkpoint=checkpoint))

    def init_distributed(self) -> ParallelDims:
        dims = FmeshDims(**vars(super().init_distributed()))
        dims.backend = self.backend = fmesh.Backend(self.device.type)
        return dims

    def close(self) -> None:
        super().close()
        self.backend.close()


if __name__ == "__main__":
    init_logger()
    trainer = FmeshTrainer(ConfigManager().parse_args())
    try:
        trainer.train()
    finally:
        trainer.close()
