"""Brings the verdict of a call to the host, at once or one call late, and raises its error."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fmesh._binding.bound import BoundMesh
from fmesh._binding.calls import kept_by
from fmesh._binding.late_checks import LateChecks
from fmesh._core.errors import BindError
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._ops.verdict import Verdict

_WAYS_OUT = (
    "If an axis holds other parameters throughout, as pipeline stages do, name it in `distinct`. Experts beside shared "
    "layers must be DTensors that are sharded over their axis. Otherwise, average the gradients before clipping."
)
_IT_WAS_EARLIER = "This error is from the last clip_grad_norm_, which returned NaN and changed no gradient."


class _History:
    """What the verdicts on a Backend's meshes have shown. All the ranks of a mesh know the same of it."""

    def __init__(self) -> None:
        self.passed_last: set[Mesh[Any]] = set()
        self.had_partials: set[Mesh[Any]] = set()


def _costs_a_wait(device: torch.device) -> bool:
    return device.type != "cpu"


class Checker:
    """For one call. Making it raises the error of the call before, if that is still unread."""

    def __init__(self, bound: BoundMesh[Any], distinct: tuple[str, ...]) -> None:
        self._mesh, self._distinct = bound.mesh, distinct
        # A fake group moves no data, so its sums say nothing.
        self._is_fake = any(dist.get_backend(bound.group(axis)) == "fake" for axis in self._mesh.axis_names)
        self._late, self._history = kept_by(bound.backend, LateChecks), kept_by(bound.backend, _History)
        self._late.read(self._mesh)
        may_be_late = self._mesh in self._history.passed_last and self._mesh not in self._history.had_partials
        self.waits = not (self._is_fake or (may_be_late and _costs_a_wait(bound.backend.device)))
        """Whether this call reads its own verdict."""

    def may_reduce_partials(self, verdict: Verdict[torch.Tensor]) -> bool:
        """Whether any rank has Partial gradients, and all agree on them. It waits for the device."""
        found = _start_reading(verdict)()
        return found.any_partial and not _is_refused(found)

    def judge(self, verdict: Verdict[torch.Tensor]) -> torch.Tensor:
        """Raises the call's error, or leaves it for later. The result says on the device whether it is refused."""
        if self._is_fake:
            return verdict.any_failed
        read = _start_reading(verdict)
        if not self.waits:
            self._late.put(self._mesh, lambda: self._conclude(read()))
        elif (error := self._conclude(read())) is not None:
            raise error
        refused: torch.Tensor = _is_refused(verdict)
        return refused

    def _conclude(self, verdict: Verdict[bool]) -> Exception | None:
        if verdict.any_partial:
            self._history.had_partials.add(self._mesh)
        if _is_refused(verdict):
            self._history.passed_last.discard(self._mesh)
        else:
            self._history.passed_last.add(self._mesh)
        error = _error_of(verdict, self._mesh, self._distinct)
        if error is not None and not self.waits:
            error.add_note(_IT_WAS_EARLIER)
        return error


def _is_refused(verdict: Verdict[Any]) -> Any:
    """On the device or on the host, as the verdict is."""
    differs = verdict.arguments_differ | verdict.shapes_differ | verdict.values_differ
    return verdict.any_failed | verdict.is_used_up | differs


def _start_reading(verdict: Verdict[torch.Tensor]) -> Callable[[], Verdict[bool]]:
    """Starts a copy to the host. The result waits for that copy, but for no work that is queued after it."""
    flags = torch.stack(verdict)
    copy = flags.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None

    def read() -> Verdict[bool]:
        if copied is not None:
            copied.synchronize()
        return Verdict(*copy.numpy().tolist())

    return read


def _error_of(verdict: Verdict[bool], mesh: Mesh[Any], distinct: tuple[str, ...]) -> Exception | None:
    """The error of every rank. There is none where a rank has failed, since that rank raises its own."""
    replicas = f"the ranks of {mesh_text(mesh)} count as replicas, except as a gradient's sharding says"
    replicas += f" and along {distinct}" if distinct else ""
    if verdict.any_failed:
        return None
    if verdict.arguments_differ:
        return BindError(
            f"all the ranks of {mesh_text(mesh)} must pass the same max_norm, distinct and norm_type, but they differ."
        )
    if verdict.is_used_up:
        return ValueError(
            f"`parameters` must give all of a rank's parameters, but on {mesh_text(mesh)} it is an iterator that is "
            "empty or has been used. Call model.parameters() anew for each call, or pass a list."
        )
    if verdict.shapes_differ:
        return BindError(
            f"{replicas}, but some lack a gradient that others have, or list their Partial gradients in another order. "
            f"A replica that left a parameter unused needs that gradient too. {_WAYS_OUT}"
        )
    if verdict.values_differ:
        return BindError(f"{replicas}, but their gradients differ by more than rounding explains. {_WAYS_OUT}")
    return None
