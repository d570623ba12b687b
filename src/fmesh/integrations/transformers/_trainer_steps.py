"""The checkpoints in a Trainer's `output_dir`: fmesh's series, and those that the stock Trainer left beside it."""

import concurrent.futures
import functools
import os
import re
from pathlib import Path
from typing import Any

import attrs
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fmesh
from fmesh.integrations._training_state import buffers_of

STATE_FILE = "trainer_state.json"
_SERIES = "_fmesh"
"""The underscore keeps the steps out of what `Trainer.push_to_hub` uploads."""
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def is_stock(path: str) -> bool:
    """Whether the stock Trainer has finished a checkpoint here. It writes this file last."""
    return Path(path, STATE_FILE).is_file()


def weights_of(model: torch.nn.Module) -> torch.nn.Module | dict[str, torch.Tensor]:
    """Returns what a step holds of a model: all of it, or under PEFT only what the pretrained files cannot give."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # An evaluation leaves gathered copies in the place of some parameters.
    adapters = set(getattr(model, "peft_config", ()))
    if not adapters:
        return model
    kept: dict[str, torch.Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        has_statistics = getattr(module, "track_running_stats", False)
        for name, tensor in [*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)]:
            parts = [part for part in name.split(".") if part not in _WRAPPERS]
            if tensor.requires_grad or has_statistics or adapters.intersection(parts):
                kept[".".join(parts)] = tensor
    return kept


def is_replica(wrapped: torch.nn.Module, optimizer: object) -> bool:
    """Whether every rank has the whole model and all of the optimizer's state, as under plain DDP."""
    is_ddp = any(isinstance(each, DistributedDataParallel) for each in wrapped.modules())
    is_zero = hasattr(getattr(optimizer, "optimizer", optimizer), "consolidate_state_dict")
    return is_ddp and not is_zero and not any(isinstance(each, DTensor) for each in wrapped.parameters())


def _staying(limit: int, best: str | None, saved: tuple[fmesh.Saved, ...]) -> list[fmesh.Saved]:
    """Trainer's rule for `save_total_limit`: the newest and the best stay in any case, and count towards it."""
    protected = [each for each in saved if each is saved[-1] or (best and Path(each.path) == Path(best).resolve())]
    others = [each for each in reversed(saved) if each not in protected]
    return protected + others[: max(0, limit - len(protected))]


@attrs.define
class RunFolder:
    """An `output_dir` during one call of `train`. With a backend, its methods are collective unless they say so."""

    output_dir: str
    backend: fmesh.Backend | None
    rewinds: bool = False
    """Whether the next save replaces the steps that are there."""
    last_saved: int | None = None
    _pending: concurrent.futures.Future[None] | None = None

    @property
    def series(self) -> fmesh.Series:
        return fmesh.Series(Path(self.output_dir, _SERIES))

    def path_of(self, step: int) -> str:
        """Local."""
        return os.path.join(self.output_dir, _SERIES, f"step-{step}")

    def newest_step(self) -> int | None:
        return max((each.step for each in self.series.list(self.backend)), default=None)

    def _stock_checkpoints(self) -> list[tuple[int, str]]:
        names = [(re.fullmatch(r"checkpoint-(\d+)", path.name), str(path)) for path in Path(self.output_dir).glob("*")]
        return [(int(name[1]), path) for name, path in names if name and is_stock(path)]

    def checkpoints(self) -> list[tuple[int, str]]:
        """Returns the step and the path of each whole checkpoint of either kind, oldest first."""
        return sorted(
            [*self._stock_checkpoints(), *((each.step, each.path) for each in self.series.list(self.backend))]
        )

    def newer_stock(self) -> str | None:
        """Returns the stock Trainer's newest whole checkpoint, unless the series has come as far."""
        step, path = max(self._stock_checkpoints(), default=(0, None))
        return path if step > (self.newest_step() or 0) else None

    def save(
        self, step: int, tree: dict[str, Any], model: torch.nn.Module, *, limit: int | None, best: str | None, now: bool
    ) -> None:
        """Saves a step, in the background unless `now`. Once it is committed, those beyond `limit` are deleted."""
        self.wait()
        keep = functools.partial(_staying, limit, best) if limit is not None and limit > 0 else None
        series = fmesh.Series(self.series.root, keep=keep)
        save = series.save if now else series.save_async
        rewind, self.rewinds, self.last_saved = self.rewinds, False, step
        self._pending = save(step, tree, self.backend, rewind=rewind, on_mismatch={buffers_of(model, "model"): "first"})

    def wait(self) -> None:
        """Waits for the background save, and raises its failure. Local."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def keep_only(self, best: str) -> None:
        steps = self.series.list(self.backend)
        if self.backend is None or self.backend.rank == 0:
            for each in steps:
                if not os.path.samefile(each.path, best):
                    fmesh.delete(each.path)
