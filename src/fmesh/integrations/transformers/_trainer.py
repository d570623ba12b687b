"""`TrainerMixin`, which puts the checkpoints of transformers' Trainer into a Series.

It overrides private methods of Trainer's. tests/real_stacks/hf_trainer.py lists them, and fails when they change.
"""

import contextlib
import dataclasses
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import torch
from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput

import fmesh
from fmesh.integrations._versions import require
from fmesh.integrations.transformers._trainer_data import Batching, check_place, check_stock_place
from fmesh.integrations.transformers._trainer_draws import Draws
from fmesh.integrations.transformers._trainer_options import check_options
from fmesh.integrations.transformers._trainer_steps import STATE_FILE, RunFolder, is_replica, is_stock, weights_of

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_log = logging.getLogger("fmesh")


@attrs.define
class _TrainCall:
    """What the mixin remembers during one call of `train`. The later fields are set as Trainer gets that far."""

    folder: RunFolder
    draws: Draws
    source: str | None = None
    """The checkpoint of fmesh's, or the root of the series, that the call resumes."""
    loader: object = None
    batching: Batching = attrs.field(init=False)
    prepared: tuple[torch.nn.Module, object] | None = None
    """The wrapped model and the loader, if they were made early so that a step could be restored."""


class TrainerMixin(_Base):
    """Makes a Trainer save in the background, with each step as one commit in `<output_dir>/_fmesh/step-<n>`.

    List it before Trainer, or a subclass of it: `class Trainer(TrainerMixin, transformers.Trainer)`. A run resumes
    fmesh's steps and the stock Trainer's, on any number of ranks. `train` is collective.
    """

    model: torch.nn.Module
    _fmesh_call: _TrainCall | None = None
    _fmesh_own_steps: frozenset[str] = frozenset()
    """The real paths of the steps that this Trainer has saved."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        require("accelerate", at_least="1.16", below="2", extra="transformers")
        earlier = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in earlier):
            raise TypeError(
                f"TrainerMixin must come before Trainer among the bases of {cls.__name__}, or it has no effect. "
                f"Write `class {cls.__name__}(TrainerMixin, Trainer)`."
            )

    if not TYPE_CHECKING:  # A type checker is to see Trainer's own signature.

        def __init__(self, model=None, args=None, *more, **options):
            # Trainer refuses to save the optimizer of a model that `from_pretrained` has sharded, but fmesh can. The
            # refusal stays for tied embeddings: after training, such a model computes other values than its state.
            is_sharded = getattr(model, "is_distributed_loading_by_transformers", False)
            if args is None or not is_sharded or getattr(model.config, "tie_word_embeddings", False):
                super().__init__(model, args, *more, **options)
                return
            given, args.save_only_model = args.save_only_model, True
            try:
                super().__init__(model, args, *more, **options)
            finally:
                args.save_only_model = self.args.save_only_model = given

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> TrainOutput:
        """Trainer's `train`. It returns once the last step is committed, and raises if a save has failed.

        Args:
            resume_from_checkpoint: the path of a step or of a stock checkpoint. True takes the newest whole one of
                either kind in `output_dir`, and starts afresh if there is none.
        """
        check_options(self)
        count = self.args.n_gpu  # Under DataParallel, one process trains on several GPUs.
        devices = [torch.device("cuda", index) for index in range(count)] if count > 1 else [self.args.device]
        with self._fmesh_folder() as folder:
            self._fmesh_call = call = _TrainCall(folder, Draws(devices))
            try:
                stock = self._fmesh_choose_source(call, resume_from_checkpoint)
                return super().train(stock, *args, **options)
            finally:
                self._fmesh_call = None

    @contextlib.contextmanager
    def _fmesh_folder(self) -> Iterator[RunFolder]:
        is_alone = self.args.world_size == 1
        with contextlib.nullcontext() if is_alone else fmesh.Backend(self.args.device.type) as backend:
            folder = RunFolder(str(self.args.output_dir), backend)
            try:
                yield folder
            finally:
                folder.wait()

    def _fmesh_choose_source(self, call: _TrainCall, wanted: str | bool | None) -> str | None:
        """Returns the checkpoint to resume if it is the stock Trainer's, and notes it in `call` if it is fmesh's."""
        if wanted is True:
            if (stock := call.folder.newer_stock()) is not None:
                return stock
            if call.folder.newest_step() is not None:
                call.source = call.folder.series.root
            elif self.is_world_process_zero():
                _log.warning("%s holds no whole checkpoint, so the run starts afresh.", self.args.output_dir)
        elif wanted:
            if is_stock(os.fspath(wanted)):
                return os.fspath(wanted)
            call.source = os.fspath(wanted)
        return None

    @property
    def _fmesh_current(self) -> _TrainCall:
        if self._fmesh_call is None:
            raise RuntimeError("TrainerMixin saves and resumes only within its own `train`. Call that.")
        return self._fmesh_call

    def _fmesh_objects(self, *, only_model: bool = False) -> dict[str, Any]:
        objects: dict[str, Any] = {"model": weights_of(self.model)}
        if not only_model:
            objects |= {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
            objects |= {} if self.accelerator.scaler is None else {"scaler": self.accelerator.scaler}
        return objects

    # Saving.

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        call, args, state = self._fmesh_current, self.args, self.state
        self.store_flos()
        if state.best_global_step and state.best_global_step in (state.global_step, call.folder.last_saved):
            state.best_model_checkpoint = call.folder.path_of(state.best_global_step)
        exportable: list[Any] = [*self.callback_handler.callbacks, self.control]
        exportable = [each for each in exportable if isinstance(each, ExportableState)]
        state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        # Each rank that passes a plain tensor copies it to host memory, so under DDP the first saves for all.
        is_needed = self.is_world_process_zero() or not is_replica(self.model_wrapped, self.optimizer)
        tree = self._fmesh_objects(only_model=args.save_only_model) if is_needed else {}
        if self.is_world_process_zero():  # The ranks' logs differ, in their timings.
            tree["trainer_state"] = json.dumps(dataclasses.asdict(state)).encode()
        tree["batching"] = attrs.asdict(call.batching)
        tree["randomness"] = fmesh.PerRank(call.draws.state())
        # Where the step is waited for in any case, a copy in host memory would gain nothing.
        now = self.control.should_training_stop or self._fmesh_has_reader()
        limit, best = args.save_total_limit, state.best_model_checkpoint
        call.folder.save(state.global_step, tree, self.model, limit=limit, best=best, now=now)
        self._fmesh_own_steps |= {os.path.realpath(call.folder.path_of(state.global_step))}

    def _fmesh_has_reader(self) -> bool:
        """Whether a callback of the user's has an `on_save`, which may expect the step to be there."""
        hooks = [getattr(type(each), "on_save", TrainerCallback.on_save) for each in self.callback_handler.callbacks]
        return any(not hook.__module__.startswith("transformers.") for hook in hooks)

    def _finalize_training(self, *args: Any, **options: Any) -> TrainOutput:
        folder = self._fmesh_current.folder
        folder.wait()
        output: TrainOutput = super()._finalize_training(*args, **options)
        if self.args.save_total_limit == 1 and (best := self.state.best_model_checkpoint) is not None:
            folder.keep_only(best)  # Trainer does the same with its own folders.
        return output

    def _load_best_model(self) -> None:
        best = str(self.state.best_model_checkpoint)
        if is_stock(best):
            super()._load_best_model()
        else:
            fmesh.restore_into(
                best, self._fmesh_objects(only_model=True), self._fmesh_current.folder.backend, partial=True
            )

    # Resuming.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Trainer's own. The loader is noted, since a resume needs it sooner than Trainer passes it on."""
        if self._fmesh_call is not None:
            self._fmesh_call.loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, stock: str | None, trial: object
    ) -> tuple[int, int]:
        call = self._fmesh_current
        call.batching = Batching.of(self, steps_per_epoch)
        place: tuple[int, int]
        if call.source is None:
            place = super()._init_training_state(max_steps, steps_per_epoch, epochs, stock, trial)
            if stock is not None:
                check_stock_place(self, stock, call.batching)
        else:
            # Which step is whole shows only as it is read, and the counters must be that step's.
            call.prepared = super()._prepare_for_training(max_steps, call.loader, None)
            path, state, batching = self._fmesh_restore(call, call.source)
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, STATE_FILE).write_text(json.dumps(state))
                place = super()._init_training_state(max_steps, steps_per_epoch, epochs, scratch, trial)
            check_place(self, path, batching, call.batching)
            if self.state.global_step >= max_steps:  # In mid-epoch, Trainer would take a step before it noticed.
                place = epochs, 0
        self._fmesh_check_later_steps(call, is_fresh=call.source is None and stock is None)
        return place

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        return self._fmesh_current.prepared or super()._prepare_for_training(*args, **options)

    def _fmesh_restore(self, call: _TrainCall, source: str) -> tuple[str, dict[str, Any], Batching]:
        """Restores the objects and notes the generators. Returns the step's path, Trainer's state and its batching."""
        folder = call.folder
        target = self._fmesh_objects()
        target.update(trainer_state=b"", batching={})
        try:
            if source != folder.series.root:
                fmesh.restore_into(path := source, target, folder.backend, skip=["randomness"], cast=True)
            elif (saved := folder.series.resume(target, folder.backend, skip=["randomness"], cast=True)) is not None:
                path = saved.path
            else:
                raise fmesh.CheckpointNotFound(f"the steps in {source} were deleted as the run began.")
        except fmesh.CheckpointError as error:
            if error.path == ("optimizer",):
                error.add_note("A step from save_only_model=True cannot be resumed. Restore its model, and train anew.")
            raise
        state, batching = json.loads(target["trainer_state"]), Batching(**target["batching"])
        like = {"randomness": fmesh.PerRank[Any](None)}
        if folder.backend is not None and batching.ranks == self.args.world_size:
            own = fmesh.restore(path, folder.backend, like=like, partial=True)
        else:
            own = fmesh.load(path, like=like, rank=self.args.process_index % batching.ranks)
        call.draws.resume_from(own["randomness"].value)
        if (best := state["best_model_checkpoint"]) is not None:  # The folder may have moved since.
            names = Path(best).parts[-1:] if Path(best).name.startswith("checkpoint-") else Path(best).parts[-2:]
            if os.path.isdir(moved := os.path.join(folder.output_dir, *names)):
                state["best_model_checkpoint"] = moved
        return path, state, batching

    def _fmesh_check_later_steps(self, call: _TrainCall, *, is_fresh: bool) -> None:
        """Refuses to train towards steps that another run has saved, which this one would have to replace."""
        folder, step = call.folder, self.state.global_step
        if call.source == folder.series.root or self.args.save_strategy == "no":
            return
        later = {path: number for number, path in folder.checkpoints() if number > step}
        replaceable = self._fmesh_own_steps if is_fresh else frozenset()
        others = [path for path in later if os.path.realpath(path) not in replaceable]
        if not others:
            folder.rewinds = bool(later)
            return
        raise fmesh.CheckpointError(
            f"a run does not replace the steps of an earlier one, but this one starts at step {step} and "
            f"{folder.output_dir} has step {later[others[-1]]}. Pass resume_from_checkpoint=True to go on from the "
            "newest. Otherwise use another output_dir, or delete the later steps."
        )

    # The generators, which `Draws` keeps.

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        call = self._fmesh_current
        if call.source is not None and options["epoch"] == options["epochs_trained"]:
            options["resume_from_checkpoint"] = call.source
        call.draws.begin_epoch(is_midway=options["steps_trained_in_current_epoch"] > 0)
        super()._run_epoch(*args, **options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Trainer's own, but it stops a step short where that step's batches are to be fetched again."""
        skip = super().get_resumed_dataloader
        if self._fmesh_call is not None and skip.__module__ == "transformers.trainer":
            num_batches -= self._fmesh_call.draws.plan_replay(num_batches, self.args.gradient_accumulation_steps)
        return skip(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **options: Any) -> Any:
        """Trainer's own, after the generators have been noted."""
        if self._fmesh_call is not None:
            self._fmesh_call.draws.before_fetch(epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **options)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        call = self._fmesh_current
        if call.source is None:
            super()._load_rng_state(checkpoint)
        else:
            call.draws.finish_resume()
