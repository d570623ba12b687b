"""Saves and restores a rank's place in its training data, and its generators. Lightning itself keeps neither.

Lightning has no hook at the moments that matter, so `DataPlace.hooks` wraps some methods of its loops.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from torch.utils import data

import fmesh
from fmesh.integrations._training_state import Randomness, randomness, set_randomness

_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
"""With DistributedSampler, the samplers that are known to start each epoch from its first sample."""


@attrs.frozen
class Progress:
    """What a checkpoint holds of one rank's place."""

    ranks: int
    batches_done: int
    """In this epoch. It is 0 at an epoch's end."""
    order: list[str] | None
    """What decides the samples of each global batch, in words for each loader. None if that is not known."""
    loader_states: list[Any]
    validation_draws: int
    """How many seeds a validation will draw that is due after this save, and that a resumed Lightning leaves out."""
    now: Randomness
    at_iter: Randomness | None
    """The generators as they were before this epoch's `iter` of the loaders."""
    at_first_batch: Randomness | None
    shares: int = attrs.Factory(lambda self: self.ranks, takes_self=True)
    """Into how many shares the data is divided. The ranks of a tensor-parallel group have one between them."""


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Has a method of one object call `wrapper`, with the original method as its first argument."""
    original, earlier = getattr(owner, name), vars(owner).get(name)
    setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))
    try:
        yield
    finally:
        delattr(owner, name)
        if earlier is not None:
            setattr(owner, name, earlier)


def _order_of(loader: Any) -> str | None:
    if type(loader) is not data.DataLoader or loader.batch_size is None:
        return None
    sampler: Any = loader.sampler
    if type(sampler) is data.DistributedSampler:
        kind = f"shuffled with seed {sampler.seed}" if sampler.shuffle else "in order"
        batch = loader.batch_size * sampler.num_replicas
    elif type(sampler) is DistributedSamplerWrapper and type(sampler.dataset._sampler) in _SAMPLERS:
        kind = f"drawn by a {type(sampler.dataset._sampler).__name__} on each of {sampler.num_replicas} ranks"
        batch = loader.batch_size * sampler.num_replicas
    elif type(sampler) in _SAMPLERS:
        kind = "in order" if type(sampler) is data.SequentialSampler else f"drawn by {type(sampler).__name__}"
        batch = loader.batch_size
    else:
        return None
    return f"{len(loader)} global batches of {batch}, {kind}"


class DataPlace:
    """Follows one `fit`. After `resume_from`, it brings the loaders to where they were."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loop: Any = trainer.fit_loop
        self._at_iter: Randomness | None = None
        self._at_first_batch: Randomness | None = None
        self._saved: Progress | None = None
        self._path = ""
        self._until_train_start = contextlib.ExitStack()

    def hooks(self) -> list[contextlib.AbstractContextManager[object]]:
        return [
            self._until_train_start,
            wrapped(self._loop, "_load_combined_loader_states", self._before_first_iter),
            wrapped(self._loop.epoch_loop, "reset", self._reset_epoch),
            wrapped(self._loop.epoch_loop, "on_run_start", self._start_epoch),
            wrapped(self._loop.epoch_loop.val_loop, "increment_progress_to_evaluation_end", self._without_drawing),
        ]

    @property
    def _loaders(self) -> list[Any]:
        return [] if self._loop._combined_loader is None else list(self._loop._combined_loader.flattened)

    @property
    def _samplers(self) -> list[Any]:
        owners = [owner for loader in self._loaders for owner in (loader, getattr(loader, "batch_sampler", None))]
        outer: list[Any] = [getattr(owner, "sampler", None) for owner in owners]
        # On several ranks Lightning wraps a sampler that it cannot replace.
        return outer + [each.dataset._sampler for each in outer if isinstance(each, DistributedSamplerWrapper)]

    @property
    def _generators(self) -> list[torch.Generator]:
        found = [getattr(each, "generator", None) for each in [*self._loaders, *self._samplers]]
        return [each for each in found if isinstance(each, torch.Generator)]

    def _randomness(self) -> Randomness:
        return randomness([self._trainer.strategy.root_device], self._generators)

    def _set_randomness(self, state: Randomness | None) -> None:
        if state is not None:
            set_randomness(state, [self._trainer.strategy.root_device], self._generators)

    def _order(self) -> list[str] | None:
        found = [order for loader in self._loaders if (order := _order_of(loader)) is not None]
        return found if len(found) == len(self._loaders) else None

    def progress(self, loader_states: list[Any]) -> Progress:
        epoch_loop = self._loop.epoch_loop
        batches = epoch_loop.batch_progress
        draws = 0
        if batches.total.completed < batches.total.processed and epoch_loop._should_check_val_fx(
            self._loop._data_fetcher
        ):
            loaders = fmesh.tree.leaves(self._trainer.val_dataloaders)
            draws = sum(isinstance(each, data.DataLoader) and each.generator is None for each in loaders)
        done = batches.current.processed  # After an exception, one more batch has been fetched but not trained on.
        if (batches.is_last_batch and done == batches.current.ready) or done >= self._loop.max_batches:
            done = 0
        states = self._randomness(), self._at_iter, self._at_first_batch
        return Progress(self._trainer.world_size, done, self._order(), loader_states, draws, *states, self._shares)

    def resume_from(self, path: str, saved: Progress) -> None:
        """Notes the place that training is to go on from."""
        self._path, self._saved = path, saved
        if saved.batches_done and saved.loader_states and self.is_divided_otherwise(saved):
            raise self._refusal(saved, "a stateful loader's place is one in a single rank's share of the data")

    @property
    def _shares(self) -> int:
        return int((self._trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1))

    def is_divided_otherwise(self, saved: Progress) -> bool:
        return bool((saved.ranks, saved.shares) != (self._trainer.world_size, self._shares))

    def _refusal(self, saved: Progress, why: str) -> fmesh.CheckpointError:
        return fmesh.CheckpointError(
            f"a resumed run must not repeat or skip samples, but {self._path} is from the middle of an epoch with a "
            f"world size of {saved.ranks} and a data-parallel size of {saved.shares}, this run has "
            f"{self._trainer.world_size} and {self._shares}, and {why}. Resume a checkpoint from the end of an epoch, "
            "or keep both sizes and the global batches. To go on as stock Lightning would, resume the file that "
            "`to_file` makes of it."
        )

    def _replays(self, saved: Progress) -> bool:
        """Whether the batches that were done are drawn again and dropped, which gives the next ones exactly."""
        return saved.batches_done > 0 and saved.order is not None and saved.order == self._order()

    def _before_first_iter(self, load_states: Callable[[], None]) -> None:
        if (saved := self._saved) is not None:
            if saved.batches_done and saved.order and self.is_divided_otherwise(saved) and not self._replays(saved):
                raise self._refusal(saved, f"its data was {saved.order}, but is now {self._order() or 'another kind'}")
            # Lightning sets the epoch only after this `iter`, which is too late for a loader that reads ahead.
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(self._loop.epoch_progress.current.processed)
            if saved.batches_done:
                self._set_randomness(saved.at_iter)
                for sampler in self._samplers if saved.loader_states else ():
                    if isinstance(sampler, DistributedSamplerWrapper):
                        self._until_train_start.enter_context(wrapped(sampler.dataset, "reset", self._shuffle_as_saved))
        load_states()
        self._at_iter = self._randomness()

    def _shuffle_as_saved(self, shuffle: Callable[[], None]) -> None:
        """torchdata starts its sampler twice as it loads a state, and each start would draw another order."""
        self._set_randomness(self._saved.at_iter if self._saved else None)
        shuffle()

    def on_train_start(self) -> None:
        """Restores the generators, after all that Lightning draws as it sets up."""
        self._until_train_start.close()
        if (saved := self._saved) is None:
            return
        self._set_randomness(saved.now)
        for _ in range(saved.validation_draws):
            iter(data.DataLoader[None](data.Dataset(), sampler=[]))
        # Lightning 2.6 miscounts in two cases, and samplers shuffle by its count of processed epochs.
        epochs = self._loop.epoch_progress
        if self._loop.restarted_on_epoch_end:  # It is about to count the saved epoch a second time.
            epochs.current.processed -= 1
            epochs.total.processed -= 1
        elif self._loop.restarted_mid_epoch and epochs.total.completed == epochs.total.started:
            self._loop.reset_restart_stage()  # It has closed the saved epoch, and would not count the next as begun.

    def _without_drawing(self, skip_validation: Callable[[], None]) -> None:
        """Lightning starts a loader for the validation that it leaves out, but not in the order of an unbroken run."""
        before = self._randomness()
        skip_validation()
        self._set_randomness(before)

    def _reset_epoch(self, reset: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            if self._saved is not None and (self._replays(self._saved) or not self._saved.batches_done):
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            reset()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        saved, done = self._saved, self._loop.epoch_loop.batch_progress.current.ready
        if saved is not None and done and not saved.batches_done:
            start(fetcher)  # Lightning first closes the epoch that was saved. The next call begins a new one.
            return
        self._saved = None
        if saved is not None and done:
            self._at_iter, self._at_first_batch = saved.at_iter, saved.at_first_batch
            if self._replays(saved):
                self._replay(saved, fetcher)
            start(fetcher)
            return
        if self._trainer.current_epoch > 0:
            self._at_iter = self._randomness()
        if saved is not None and fetcher.length is not None and self._loop.is_resuming:
            iter(fetcher)  # Lightning has made this epoch's iterator already, before the generators were restored.
        start(fetcher)
        self._at_first_batch = self._randomness()

    def _replay(self, saved: Progress, fetcher: Any) -> None:
        now = self._randomness()
        if self._trainer.current_epoch > 0:  # Persistent workers draw a seed at their first `iter`, and at no other.
            self._set_randomness(saved.at_iter)
            iter(fetcher)
        self._set_randomness(saved.at_first_batch)
        for _ in range(saved.batches_done):
            next(fetcher.iterator)
        self._set_randomness(now)
