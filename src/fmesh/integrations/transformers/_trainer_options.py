"""The options of a Trainer that fmesh's checkpoints cannot follow."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from transformers.utils.import_utils import is_sagemaker_mp_enabled

if TYPE_CHECKING:
    from transformers import Trainer

_TRUE = ("1", "ON", "YES", "TRUE")
_STOCK = "Use the stock Trainer"
_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler")
"""The methods that read a stock checkpoint. A subclass that has its own may keep further state there."""


def _uploaders(trainer: "Trainer") -> Iterator[str]:
    """Yields the settings under which a reporting callback uploads the folder `checkpoint-<n>` after each save."""
    for callback in trainer.callback_handler.callbacks:
        kinds = {kind.__name__ for kind in type(callback).__mro__}
        if "WandbCallback" in kinds and os.environ.get("WANDB_LOG_MODEL") == "checkpoint":
            yield "WANDB_LOG_MODEL=checkpoint"
        if "MLflowCallback" in kinds and os.environ.get("HF_MLFLOW_LOG_ARTIFACTS", "").upper() in _TRUE:
            yield "HF_MLFLOW_LOG_ARTIFACTS"
        if "ClearMLCallback" in kinds and os.environ.get("CLEARML_LOG_MODEL", "TRUE").upper() in _TRUE:
            yield "CLEARML_LOG_MODEL"
        if "NeptuneCallback" in kinds and getattr(callback, "_should_upload_checkpoint", False):
            yield "NeptuneCallback(log_checkpoints=...)"
        if "FlyteCallback" in kinds and getattr(callback, "sync_checkpoints", False):
            yield "FlyteCallback(sync_checkpoints=True)"


def _unfollowed(trainer: "Trainer") -> Iterator[str]:
    args = trainer.args
    if trainer.is_deepspeed_enabled:
        yield f"deepspeed, whose engine keeps the optimizer's state to itself. {_STOCK}, or FSDP2"
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        yield "fsdp in version 1, whose shards are no DTensors. Pass fsdp_config={'version': 2}"
    if is_sagemaker_mp_enabled():
        yield f"SageMaker's model parallelism. {_STOCK}"
    if args.device.type not in ("cpu", "cuda"):
        yield f"the device {args.device.type!r}, which is neither the CPU nor CUDA. {_STOCK}"
    if args.save_on_each_node:
        yield "save_on_each_node, since the ranks write one checkpoint together. Use a folder that all hosts mount"
    if args.push_to_hub and args.hub_strategy != "end":
        yield "push_to_hub at each save, since a step is no pretrained folder. Pass hub_strategy='end'"
    if args.enable_jit_checkpoint:
        yield (
            "enable_jit_checkpoint, under which each rank saves when its own timer ends. Set should_save and "
            "should_training_stop from a callback that asks an fmesh.Trigger"
        )
    if args.auto_find_batch_size:
        yield "auto_find_batch_size, which starts the run again with other batches. Set per_device_train_batch_size"
    if trainer.hp_search_backend is not None:
        yield f"hyperparameter_search, whose trials move Trainer's own folders about. {_STOCK} for the search"
    for name in _LOADERS:
        if not (method := getattr(type(trainer), name)).__module__.startswith("transformers."):
            yield (
                f"{method.__qualname__}, which does not run for fmesh's steps. Keep what it loads in the model, or in "
                f"a callback that is an ExportableState. Then put `{name} = transformers.Trainer.{name}` in your class"
            )
    for setting in _uploaders(trainer):
        yield f"{setting}, which uploads the folders `checkpoint-<n>`. Turn it off"


def check_options(trainer: "Trainer") -> None:
    """Raises a ValueError that names every option which cannot be followed."""
    if found := list(_unfollowed(trainer)):
        raise ValueError(" ".join(f"fmesh's TrainerMixin cannot follow {each}." for each in found))
