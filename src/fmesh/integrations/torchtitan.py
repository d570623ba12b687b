"""torchtitan 0.4's checkpoints, in a Series. In a recipe:

    from fmesh.integrations.torchtitan import CheckpointManager

    config.checkpointer = CheckpointManager.Config(interval=500)

Steps go to a folder beside `checkpointer.folder`, with "-fmesh" added to its name, since stock torchtitan would take
them for debris in its own folder and delete them. A run goes on from the newest step in either folder.
"""

import concurrent.futures
import contextlib
import dataclasses
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

import fmesh
from fmesh.integrations._titan_names import NAME_OF_0_3, with_names_of_0_4
from fmesh.integrations._versions import require

require("torchtitan", at_least="0.4", below="0.5", extra="torchtitan")

from torch_checkpointing.metadata_serialization import METADATA_FILE_NAME
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
from torchtitan.components import checkpointer as stock
from torchtitan.components.checkpointer import DATALOADER, EMA, LR_SCHEDULER, MODEL, OPTIMIZER, TRAIN_STATE
from torchtitan.components.checkpointer.torch_checkpointing import TorchCheckpointingManager
from torchtitan.tools import filesystem, utils

__all__ = ["CheckpointManager"]

_log = logging.getLogger("fmesh")

_FOLLOWED = {
    "async_mode",
    "enable_first_step_checkpoint",
    "exclude_from_loading",
    "export_dtype",
    "folder",
    "initial_load_in_hf",
    "initial_load_in_hf_quantized",
    "initial_load_model_only",
    "initial_load_path",
    "interval",
    "keep_latest_k",
    "last_save_in_hf",
    "last_save_model_only",
    "load_only",
    "load_step",
    "purge_exempt",
}
_RANDOM = "random"
"""The key of torch's generators in a step. Stock torchtitan does not save them."""
_IS_LAST = "is_last"
"""A metric of the step that ends a run."""
_STEP = re.compile(r"step-(0|[1-9]\d*)")
_SHARE = re.compile(r"dp_rank_\d+")
"""The key under which a loader has its place in one share of the data."""
_FILE_OF_A_RANK = re.compile(r"(?P<key>.+)_(?P<rank>\d+)\.pt")
_DEGREES = ("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep")


class _DataCursor:
    """A loader's place in one share. As an object, it gets what was saved even if that has other keys by now."""

    def __init__(self, state: object) -> None:
        self.state = state

    def state_dict(self) -> object:
        return self.state

    def load_state_dict(self, state: object) -> None:
        self.state = state


class _SavedNames(NamedTuple):
    """The names in a checkpoint that fmesh can read."""

    tree: Mapping[str, Any]

    @property
    def is_flat(self) -> bool:
        """Whether the model's tensors lie at the root, where stock torchtitan puts them."""
        return not isinstance(self.tree.get(MODEL), Mapping)

    def keys_beside_model(self) -> set[str]:
        return {key for key, each in self.tree.items() if key != MODEL and isinstance(each, Mapping)}

    def may_be_of_0_3(self) -> bool:
        if _RANDOM in self.tree or "dp_world_size" in self.tree.get(DATALOADER, ()):
            return False
        return any(map(NAME_OF_0_3.search, self.tree if self.is_flat else self.tree[MODEL]))


class CheckpointManager(stock.CheckpointManager):
    """torchtitan builds it in the place of its own manager, and makes all its calls on every rank."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):
        """torchtitan's options. `keep_latest_k` may also be 1, since nothing is deleted before a step is whole."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"

        def __post_init__(self) -> None:
            _stock_config(self)  # torchtitan checks its own options.

    def __init__(self, config: Config, **parts: Any) -> None:
        if dist.get_backend() == "fake":
            raise ValueError(
                "a checkpoint needs every rank, but with a fake comm.backend most do not exist. Set checkpointer=None."
            )
        # The stock manager only imports and exports weights here, so it needs no thread and no group.
        super().__init__(dataclasses.replace(_stock_config(config), keep_latest_k=0, async_mode="disabled"), **parts)
        self._options, self._parts = config, parts
        self._newest = fmesh.Keep(last=config.keep_latest_k or None)
        self._series = fmesh.Series(f"{self.folder.rstrip('/')}-fmesh", keep=self._steps_to_keep)
        self._must_rewind = False
        self._backend = fmesh.Backend(utils.device_type)
        self.save_future: concurrent.futures.Future[None] | None = None

    def __del__(self) -> None:
        """Does nothing. The stock manager closes here, but the collector must not choose when a Backend closes."""

    def _close(self) -> None:
        self._backend.close()

    def _wait_for_saving(self) -> None:
        future, self.save_future = self.save_future, None
        if future is not None:
            future.result()

    def _steps_to_keep(self, saved: Sequence[fmesh.Saved]) -> list[int]:
        exempt = [each.step for each in saved if self.purge_exempt is not None and self.purge_exempt(each.step)]
        return sorted({*self._newest(saved), *exempt})

    def _random_state(self) -> dict[str, object]:
        """Returns this rank's generators, and the layout, which decides which ranks must draw the same numbers."""
        device, context = self._backend.device, getattr(self.states.get(TRAIN_STATE), "parallelism_context", None)
        generators = [torch.default_generator]
        if device.type != "cpu":
            generators.append(torch.get_device_module(device).default_generators[device.index])
        layout = {name: getattr(context, name, None) for name in _DEGREES}
        layout |= {"ranks": self._backend.world_size, "device": device.type}
        return {"layout": layout, "generators": fmesh.PerRank(generators)}

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        # Step 0 is a seed checkpoint, which holds the model alone.
        tree = {key: each.state_dict() for key, each in self.states.items() if curr_step or key == MODEL}
        future = self._series.save_async(
            curr_step,
            tree | ({_RANDOM: self._random_state()} if curr_step else {}),
            self._backend,
            metrics={_IS_LAST: 1} if last_step else None,
            rewind=self._must_rewind,
        )
        self.save_future, self._must_rewind = future, False
        if last_step or self._options.async_mode == "disabled":
            self.maybe_wait_for_saving()
        if last_step and self.last_save_model_only:
            self._save_last_step(curr_step)
        return True

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Restores a step, by default the newest, or else the initial weights. False means a fresh start."""
        own = {each.step: each for each in self._series.list(self._backend)}
        if step != -1:
            self._go_back(step, own)
        elif (theirs := self._stock_step(after=max(own, default=-1))) is not None:
            self._restore(filesystem.join(self.folder, f"step-{theirs}"), model_only=theirs == 0)
        elif own:
            self._resume(list(own.values()))
        else:
            return self._load_initial()
        return True

    def _stock_step(self, *, after: int) -> int | None:
        """Returns the newest finished step in the stock folder, if it is later than `after`. Rank 0 looks for all."""
        found: list[int | None] = [None]
        if self._backend.rank == 0 and filesystem.isdir(self.folder):
            steps = [int(match[1]) for match in map(_STEP.fullmatch, filesystem.listdir(self.folder)) if match]
            later = sorted((step for step in steps if step > after), reverse=True)
            found = [next((each for each in later if _is_finished(filesystem.join(self.folder, f"step-{each}"))), None)]
        dist.broadcast_object_list(found)
        return found[0]

    def _go_back(self, step: int, own: Mapping[int, fmesh.Saved]) -> None:
        path = own[step].path if step in own else filesystem.join(self.folder, f"step-{step}")
        if step not in own and not _is_finished(path):
            raise FileNotFoundError(
                f"checkpointer.load_step is {step}, but neither {self.folder} nor {self._series.root} has that step."
            )
        if not self.load_only and (later := self._stock_step(after=step)) is not None:
            raise fmesh.CheckpointError(
                f"checkpointer.load_step is {step}, but {self.folder} has step {later}, from which the next start "
                "would go on. fmesh deletes nothing in that folder, so move its later steps away."
            )
        self._restore(path, model_only=step == 0)
        self._must_rewind = not self.load_only and max(own, default=-1) > step
        if self._must_rewind:
            _log.warning("the next save deletes the steps after %d in %s, as load_step is set", step, self._series.root)

    def _resume(self, steps: Sequence[fmesh.Saved]) -> None:
        """Restores the newest of our steps that is whole."""
        for newest in reversed(steps):
            try:
                contents = _SavedNames(fmesh.metadata(newest.path))
                break
            except fmesh.CheckpointDamaged:
                if newest is steps[0]:
                    raise
        if _RANDOM not in contents.tree:  # It is a seed, or something other than this class wrote it.
            self._restore(newest.path, model_only=newest.step == 0)
            return
        target, skip = self._target(newest.path, contents, model_only=False)
        resumed = self._series.resume(target, self._backend, skip=skip, cast=True)
        if resumed is None:
            raise fmesh.CheckpointError(f"the steps in {self._series.root} were deleted while the run was starting.")
        self._take(target)
        if _IS_LAST in resumed.metrics and self.last_save_model_only and not self.load_only:
            # A kill may have come between the last step and its export, and no later save would make up for that.
            is_exported = [self._is_valid_checkpoint(filesystem.join(self.folder, f"step-{resumed.step}"))]
            dist.broadcast_object_list(is_exported)
            if not is_exported[0]:
                self._save_last_step(resumed.step)

    def _load_initial(self) -> bool:
        if self.initial_load_in_hf:
            return bool(super().load())
        if self.initial_load_path:
            self._restore(self.initial_load_path, model_only=self.initial_load_model_only)
        return bool(self.initial_load_path)

    def _restore(self, path: str, *, model_only: bool) -> None:
        """Restores one checkpoint, whoever wrote it."""
        if _is_torch_checkpointings(path):
            self._restore_through_torch_checkpointing(path, model_only=model_only)
            return
        contents = _SavedNames(fmesh.metadata(path))
        target, skip = self._target(path, contents, model_only=model_only)
        if contents.may_be_of_0_3():
            fmesh.restore_into(self._upgraded(path, contents, target), target, self._backend, cast=True)
        elif contents.is_flat:
            flat = {key: each for key, each in target.items() if key != MODEL} | target[MODEL]
            fmesh.restore_into(path, flat, self._backend, skip=skip, cast=True)
        else:
            fmesh.restore_into(path, target, self._backend, skip=skip, cast=True)
        self._take(target)

    def _restore_through_torch_checkpointing(self, path: str, *, model_only: bool) -> None:
        """fmesh has no reader for this format, so the manager that wrote it reads the tensors.

        The plain values are read here. On another layout that manager looks for them in the wrong ranks' files, and
        silently leaves out the optimizer's, so that the first step would have the learning rate of a new run.
        """
        files = [match for match in map(_FILE_OF_A_RANK.fullmatch, filesystem.listdir(path)) if match]
        saved, ranks = {each["key"] for each in files} - {MODEL}, len({each["rank"] for each in files})
        wanted = self._wanted(path, saved, model_only=model_only)

        def saved_states(key: str) -> Iterator[Mapping[str, Any]]:
            """Yields each rank's state, from this rank's on. Tensors are only mapped."""
            for offset in range(ranks):
                file = filesystem.join(path, f"{key}_{(self._backend.rank + offset) % ranks}.pt")
                yield torch.load(file, map_location="cpu", mmap=True, weights_only=False)

        plain = [key for key in wanted if key in (LR_SCHEDULER, TRAIN_STATE)]
        if DATALOADER in wanted and "dp_world_size" in (live := self.states[DATALOADER].state_dict()):
            _check_loader(path, live, next(saved_states(DATALOADER)))
            plain.append(DATALOADER)
        config = TorchCheckpointingManager.Config(load_only=True, keep_latest_k=0)
        storage = LocalFileSystemStorageConfig(use_direct_io=False)  # Not every file system takes direct I/O.
        with contextlib.closing(TorchCheckpointingManager(config, **self._parts, storage_config=storage)) as reader:
            rest = {key: self.states[key] for key in wanted if key not in plain}
            reader._load_checkpoint(rest, path, from_hf=False, from_quantized=False)
        for key in (key for key in wanted if key in (*plain, OPTIMIZER)):
            state = self.states[key].state_dict()
            names = {name for name, each in state.items() if not torch.is_tensor(each)}
            self.states[key].load_state_dict(state | _first_values(names, saved_states(key), f"{key} in {path}"))
        self._start_ema_unless_in(wanted)

    def _wanted(self, path: str, saved: set[str], *, model_only: bool) -> list[str]:
        """Returns the keys of the states to restore. `saved` has those of the checkpoint, but for the model."""
        if model_only:
            return [MODEL]
        if unknown := set(self.exclude_from_loading) - {*self.states, *saved, _RANDOM}:
            raise ValueError(
                f"checkpointer.exclude_from_loading has {sorted(unknown)}, but the states are {sorted(self.states)}."
            )
        wanted = [key for key in self.states if key not in self.exclude_from_loading]
        _check_keys(path, set(wanted) - {MODEL}, saved - {_RANDOM, *self.exclude_from_loading})
        return wanted

    def _target(self, path: str, contents: _SavedNames, *, model_only: bool) -> tuple[dict[str, Any], list[str]]:
        """Returns the tree to fill, and the saved keys to skip.

        The tree has the objects' states and not the objects. Those would each get all ranks' keys, and overlook any
        that are missing.
        """
        saved = contents.keys_beside_model()
        wanted = self._wanted(path, saved, model_only=model_only)
        target = {key: dict(self.states[key].state_dict()) for key in wanted}
        if DATALOADER in target:
            _check_loader(path, live := target[DATALOADER], contents.tree[DATALOADER])
            target[DATALOADER] = {
                key: _DataCursor(each) if _SHARE.fullmatch(key) else each for key, each in live.items()
            }
        if _RANDOM in saved and not model_only and _RANDOM not in self.exclude_from_loading:
            random = self._random_state()
            target |= {_RANDOM: random} if random["layout"] == contents.tree[_RANDOM]["layout"] else {}
        return target, sorted(saved - target.keys())

    def _take(self, target: Mapping[str, Any]) -> None:
        """Hands the restored states to their objects."""
        for key in (key for key in self.states if key in target):
            state = {name: each.state if isinstance(each, _DataCursor) else each for name, each in target[key].items()}
            self.states[key].load_state_dict(state)
        self._start_ema_unless_in(target)

    def _start_ema_unless_in(self, restored: Collection[str]) -> None:
        if EMA in self.states and EMA not in restored:
            self.states[EMA].load_state_dict({})  # An empty state makes it start from the model's weights.

    def _upgraded(self, path: str, contents: _SavedNames, target: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a lazy tree of what torchtitan 0.3 saved, with the names and the fused weights of 0.4."""
        tree, beside = fmesh.load(path, lazy=True), contents.keys_beside_model()
        if contents.is_flat:
            tree[MODEL] = {key: each for key, each in tree.items() if key not in beside}
        modules = [pair for part in self._parts["model_parts"] for pair in part.named_modules()]
        own_dims = {_unwrapped(name): each.head_dim for name, each in modules if hasattr(each, "wqkv")}
        # All ranks must pass one source, but each stage of a pipeline knows only its own layers.
        gathered: list[Any] = [None] * self._backend.world_size
        dist.all_gather_object(gathered, ([*target[MODEL], *target.get(OPTIMIZER, ())], own_dims))
        names = {name for each, _ in gathered for name in each}
        head_dims = {name: dim for _, each in gathered for name, dim in each.items()}
        for key in target.keys() & {MODEL, OPTIMIZER}:
            tree[key] = with_names_of_0_4(tree[key], names, head_dims)
        if biases := sorted(name for name in tree[MODEL].keys() - names if name.endswith(".expert_bias_E")):
            raise fmesh.CheckpointError(
                f"the model in {path} routes with {biases[0]}, which this one lacks. In the recipe, give each "
                "MoE.Config the load_balance_coeff that it had, which was 1e-3 by default in torchtitan 0.3."
            )
        return {key: tree[key] for key in target}


def _stock_config(config: CheckpointManager.Config) -> stock.CheckpointManager.Config:
    """Returns the same options for the stock manager. Raises for one that a later torchtitan has added."""
    options = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name in _FOLLOWED:
            options[field.name] = 2 if field.name == "keep_latest_k" and value == 1 else value
        elif value != default:
            raise ValueError(f"fmesh cannot follow checkpointer.{field.name}={value!r}. Leave it at {default!r}.")
    return stock.CheckpointManager.Config(**options)


def _is_torch_checkpointings(path: str) -> bool:
    return bool(filesystem.isfile(filesystem.join(path, METADATA_FILE_NAME)))


def _first_values(names: set[str], states: Iterable[Mapping[str, Any]], what: str) -> dict[str, Any]:
    """Returns the value for each name from the first state that has it, and takes no more states than that needs."""
    found: dict[str, Any] = {}
    for state in states:
        found = {name: state[name] for name in names & state.keys()} | found
        if len(found) == len(names):
            return found
    raise fmesh.CheckpointError(
        f"{what} lacks {min(names - found.keys())!r}. To go on without that state, add it to "
        "checkpointer.exclude_from_loading for one start."
    )


def _is_finished(path: str) -> bool:
    """Whether a folder holds a checkpoint or weights, and not just what a killed save left."""
    try:
        return _is_torch_checkpointings(path) or fmesh.metadata(path) is not None
    except fmesh.CheckpointNotFound:
        return False


def _check_keys(path: str, wanted: set[str], saved: set[str]) -> None:
    if wanted and not saved:
        raise fmesh.CheckpointError(
            f"a run resumes from its whole state, but {path} has only the model, as after last_save_model_only. Move "
            "it away to go on from the step before, or make it the checkpointer.initial_load_path of a new run."
        )
    if odd := sorted(wanted ^ saved):
        raise fmesh.CheckpointError(
            f"a run resumes the states that it saved, but {path} has {sorted(saved)} and the run has {sorted(wanted)}. "
            f"To go on without {odd}, add that to checkpointer.exclude_from_loading for one start."
        )


def _check_loader(path: str, live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Refuses a place in the data that means nothing to this loader."""
    shares, now = saved.get("dp_world_size"), live.get("dp_world_size")
    if now is None:
        return  # The loader is not torchtitan's. The restore compares its keys.
    if "world_size" in saved:
        problem = "is that of torchtitan 0.3's loader, which orders and packs the data in another way"
    elif shares != now:
        problem = f"was saved for {shares} data-parallel ranks, and there are now {now}"
    else:
        return
    raise fmesh.CheckpointError(
        f"the place in the data in {path} {problem}, so samples would repeat or be missed. To start the data from its "
        f"beginning, add {DATALOADER!r} to checkpointer.exclude_from_loading for one start."
    )


def _unwrapped(name: str) -> str:
    """Returns a module's name as its keys have it, without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if not part.startswith("_"))
