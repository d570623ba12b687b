"""torchtitan 0.3's Trainer with its meshes from fmesh, and its checkpoints in a Series, with the usual arguments:

torchrun --nproc-per-node 8 examples/titan.py --module llama3 --config llama3_debugmodel --checkpoint.enable

A run goes on from the latest step in `checkpoint.folder`, under any layout, also if stock torchtitan wrote that step.
Of the checkpoint options it follows `folder`, `interval`, `keep_latest_k` and `exclude_from_loading`.
"""

import dataclasses
import os
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims
from torchtitan.tools.logging import init_logger
from torchtitan.trainer import Trainer

import fmesh

NOT_FOLLOWED = [
    "initial_load_path",
    "initial_load_in_hf",
    "load_step",
    "load_only",
    "last_save_in_hf",
    "export_dtype",
    "create_seed_checkpoint",
]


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


class Checkpointer:
    """What the Trainer calls in the place of its CheckpointManager."""

    def __init__(self, trainer: "FmeshTrainer", config: Any) -> None:
        self.backend, self.config = trainer.backend, config
        root = config.folder if "://" in config.folder else os.path.join(trainer.config.dump_folder, config.folder)
        self.series = fmesh.Series(root, keep=fmesh.Keep(last=config.keep_latest_k or None))
        self.run = {
            "model": fmesh.merged(*trainer.model_parts),
            "optimizer": trainer.optimizers,
            "lr_scheduler": trainer.lr_schedulers,
            "dataloader": trainer.dataloader,
            "train_state": trainer,
        }

    def load(self, step: int = -1) -> bool:
        if (saved := self.series.latest(self.backend)) is None:
            return False
        source: Any = saved.path
        if saved.time is None:  # Stock torchtitan wrote it, with the model's tensors at the root.
            weights = fmesh.load(saved.path, lazy=True)
            source = {key: weights.pop(key) for key in self.run if key in weights} | {"model": weights}
        fmesh.restore_into(source, self.run, self.backend, skip=self.config.exclude_from_loading)
        return True

    def save(self, step: int, last_step: bool = False) -> None:
        if last_step or step % self.config.interval == 0:
            # The stages of a pipeline seed their loaders apart, though they read the same data.
            self.series.save_async(step, self.run, self.backend, on_mismatch={"dataloader": "first"})

    def maybe_wait_for_staging(self) -> None:
        """`save_async` has its copy when it returns."""

    def close(self) -> None:
        """Closing the Backend waits for the last save."""


class FmeshTrainer(Trainer):
    def __init__(self, config: Trainer.Config) -> None:
        defaults = type(config.checkpoint)()
        for name in NOT_FOLLOWED:
            if getattr(config.checkpoint, name) != getattr(defaults, name):
                raise ValueError(f"this example does not follow checkpoint.{name}. Leave it at its default.")
        parallelism = dataclasses.replace(config.parallelism, spmd_backend="partial_dtensor")
        switched_off = dataclasses.replace(config.checkpoint, enable=False)
        super().__init__(dataclasses.replace(config, parallelism=parallelism, checkpoint=switched_off))
        if config.checkpoint.enable:
            self.checkpointer = Checkpointer(self, config.checkpoint)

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
    trainer.train()
    trainer.close()
