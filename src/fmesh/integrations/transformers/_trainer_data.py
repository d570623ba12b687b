"""Checks that a resumed Trainer goes on where the saved run was in its data.

Trainer finds that place from the step's number alone, which is right only while a step takes the same samples.
"""

from collections.abc import Sized
from typing import TYPE_CHECKING, Self

import attrs

import fmesh

if TYPE_CHECKING:
    from transformers import Trainer

_SAME_ON_ANY_RANKS = ("random", "sequential")
"""The values of `train_sampling_strategy` whose order does not depend on a rank's share of the batch."""
_IGNORE = "or pass ignore_data_skip=True to start an epoch from its first sample."


@attrs.frozen
class Batching:
    """How a run divides its data into steps."""

    ranks: int
    samples_per_step: int
    steps_per_epoch: int | None
    """None for data without a length."""
    shares: int = attrs.Factory(lambda self: self.ranks, takes_self=True)
    """The data-parallel size."""

    @classmethod
    def of(cls, trainer: "Trainer", steps_per_epoch: int) -> Self:
        args = trainer.args
        samples = trainer.get_total_train_batch_size(args)
        if trainer.accelerator.split_batches:
            samples = args.train_batch_size * args.gradient_accumulation_steps
        steps = steps_per_epoch if isinstance(trainer.train_dataset, Sized) else None
        shares = args.world_size // (trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size())
        return cls(args.world_size, samples, steps, shares)


def check_place(trainer: "Trainer", path: str, saved: Batching, now: Batching) -> None:
    """Raises if a run that resumes one of fmesh's steps would repeat or skip samples."""
    if trainer.args.ignore_data_skip:
        return
    if saved.samples_per_step != now.samples_per_step:
        raise fmesh.CheckpointError(
            f"a resumed run must take as many samples in a step as before, or it repeats or skips some. {path} took "
            f"{saved.samples_per_step} with a world size of {saved.ranks}, and this run takes {now.samples_per_step} "
            f"with {now.ranks}. Change per_device_train_batch_size or gradient_accumulation_steps to match, {_IGNORE}"
        )
    if saved.steps_per_epoch != now.steps_per_epoch:
        raise fmesh.CheckpointError(
            f"in a resumed run an epoch must have as many steps as before, or it repeats or skips samples. It had "
            f"{saved.steps_per_epoch} in {path} and has {now.steps_per_epoch} now. Keep the data and "
            f"gradient_accumulation_steps as they were, {_IGNORE}"
        )
    if saved.shares == now.shares:
        return
    strategy = trainer.args.train_sampling_strategy
    if strategy not in _SAME_ON_ANY_RANKS and now.steps_per_epoch and trainer.state.global_step % now.steps_per_epoch:
        raise fmesh.CheckpointError(
            f"train_sampling_strategy={strategy!r} orders the samples by the number of ranks, but {path} is from the "
            f"middle of an epoch with a data-parallel size of {saved.shares}, and this run has {now.shares}. Resume a "
            f"step that ends an epoch, {_IGNORE}"
        )


def check_stock_place(trainer: "Trainer", path: str, now: Batching) -> None:
    """The same for a checkpoint of the stock Trainer's, which records only how many epochs were done."""
    state = trainer.state
    if trainer.args.ignore_data_skip or now.steps_per_epoch is None:
        return
    if abs(state.epoch * now.steps_per_epoch - state.global_step) >= 1:
        raise fmesh.CheckpointError(
            f"a resumed run must go on where it was in the data, but step {state.global_step} was at epoch "
            f"{state.epoch:.4g} in {path}, and is at {state.global_step / now.steps_per_epoch:.4g} with this run's "
            f"{now.samples_per_step} samples in a step. Keep the data and the number of samples in a step as they "
            f"were, {_IGNORE}"
        )
