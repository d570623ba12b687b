"""`stream`, which gives the whole tensors of a sharded model one at a time."""

import functools
from collections.abc import Iterator, Mapping

import torch

from fmesh._binding.backend import Backend
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_int
from fmesh._core.text import brief, dotted, name_path
from fmesh._formats.source import whole_array
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._objects.members import without_wrappers
from fmesh._outline.nodes import ArrayNode, Outline, PerRankNode, describe, ends
from fmesh._plan.plan import Wanted, allocate
from fmesh._plan.scales import needs_its_scale, saved_scales
from fmesh._tensors.dtypes import CASTABLE
from fmesh._tensors.info import TensorInfo
from fmesh._transfer.fetch import Ask, Fetch
from fmesh._transfer.recipes import check_not_in_parts
from fmesh._transfer.supplier import RanksSupplier, whole_job
from fmesh._transfer.whole import WholeTensors, check_same_arguments
from fmesh._union.copies import OnMismatch

_VERB = "stream"


def _named(outline: Outline, dtype: torch.dtype | None, device: torch.device) -> dict[str, Wanted]:
    """Returns the tensors in the union's order, which is the same on all ranks. Plain values are left out."""
    found: dict[str, Wanted] = {}
    scales = saved_scales(outline.root) if dtype is not None else {}
    for path, node in ends(outline.root):
        if isinstance(node, PerRankNode) or (isinstance(node, ArrayNode) and node.form.kind == "ndarray"):
            raise CheckpointError(
                f"a stream has only tensors that are the same on all ranks, but {name_path(path)} is {describe(node)}. "
                "Put a tensor in its place, or leave it out.",
                path=path,
            )
        if not (isinstance(node, ArrayNode) and node.form.is_tensor):
            continue
        check_not_in_parts(node, path)
        if scales.get(node):
            raise needs_its_scale(path, scales[node][0][0], outline.words)
        if (name := without_wrappers(dotted(path))) in found:
            raise CheckpointError(f"cannot stream: the name {name!r} would occur twice. Rename one key.", path=path)
        found[name] = whole_array(node, path, dtype if node.form.read_as in CASTABLE else None)._replace(device=device)
    return found


class _Pass:
    """One pass over a stream, as one collective call with a step before each tensor."""

    def __init__(self, session: Session, tensors: WholeTensors, wanted: Mapping[str, Wanted], to: int | None) -> None:
        self._session, self._tensors, self._to = session, tensors, to
        self._wanted, self._receivers = wanted, list(range(session.world_size)) if to is None else [to]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        session, left = self._session, len(self._wanted)
        if not left:
            session.carry_out(lambda: None)
        for name, wanted in self._wanted.items():
            left -= 1
            # The call is over before the last tensor is given out, so nobody has to ask for one more.
            outs = session.within(functools.partial(self._fetch, wanted))
            if outs is None or not left:
                session.carry_out(functools.partial(session.run, lambda: None))
            if outs is None:
                return
            try:
                if outs:
                    yield name, outs.pop()
            except BaseException:
                if left:
                    self._leave(name)
                raise

    def _fetch(self, wanted: Wanted) -> list[torch.Tensor] | None:
        """Returns a list with the tensor if this rank receives it, and None if the only receiver has left."""
        own = [wanted] if self._session.rank in self._receivers else []
        fetches, outs = list[Fetch](), list[torch.Tensor]()

        def get_ready() -> bool:
            fetches.append(self._tensors.prepare([Vote(self._receivers, [Ask.of(wanted)])]))
            outs.extend(map(allocate, own))
            return True

        if not self._session.step(get_ready, lambda votes: all(goes_on for _, goes_on in votes)):
            return None
        self._tensors.run(fetches[0], own, outs)
        return outs

    def _leave(self, name: str) -> None:
        """Waits for no rank that may be in the body of its own loop, since that one may be waiting for this one."""
        session = self._session
        if self._to is None:
            text = f"it left the loop after {name!r}. All ranks must take the same tensors. For one rank, pass `to`."
            session.withdraw(CheckpointError(text))
            return

        def stop() -> None:
            session.step(lambda: False, lambda votes: False)
            session.run(lambda: None)

        session.carry_out(stop)


class Stream:
    """What `stream` returns. Each loop over it is a collective call, and reads the tensors as they are then."""

    def __init__(
        self, tree: object, backend: Backend, dtype: torch.dtype | None, to: int | None, on_mismatch: OnMismatch
    ) -> None:
        self._team = whole_job(_VERB, backend)
        self._tree, self._backend, self._dtype, self._on_mismatch = tree, backend, dtype, on_mismatch
        self._to = self._team.before(_VERB, lambda: self._checked(to))
        self._infos: dict[str, TensorInfo] = {}
        self._begin()[0].carry_out(lambda: None)

    def _checked(self, to: object) -> int | None:
        if not (self._dtype is None or (isinstance(self._dtype, torch.dtype) and self._dtype in CASTABLE)):
            raise CheckpointError(f"dtype must be a floating one such as torch.bfloat16, but got {brief(self._dtype)}.")
        if to is None:
            return None
        if not 0 <= (rank := as_int(to, "to")) < self._backend.world_size:
            raise CheckpointError(f"`to` must be one of the job's {self._backend.world_size} ranks, but got {rank}.")
        return rank

    def _begin(self) -> tuple[Session, _Pass]:
        backend, dtype, to = self._backend, self._dtype, self._to

        def open_call() -> _Pass:
            check_same_arguments(session, _VERB, lambda: f"dtype={dtype}, to={to}")
            tensors = WholeTensors(backend, session, ranks)
            wanted: dict[str, Wanted] = {}
            session.run(lambda: wanted.update(_named(tensors.outline, dtype, backend.device)))
            self._infos = {
                name: TensorInfo(each.shape, each.cast_to or each.array.form.read_as, None)
                for name, each in wanted.items()
            }
            return _Pass(session, tensors, wanted, to)

        with torch.no_grad():
            ranks = self._team.before(_VERB, lambda: RanksSupplier(backend, _VERB, self._tree, self._on_mismatch))
            session = self._team.begin(_VERB)
            return session, session.within(open_call)

    def metadata(self) -> dict[str, TensorInfo]:
        """The name, whole shape and dtype of each tensor, in the stream's order. Local, and the same on all ranks."""
        return dict(self._infos)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self._begin()[1]


def stream(
    tree: object,
    backend: Backend,
    *,
    dtype: torch.dtype | None = None,
    to: int | None = None,
    on_mismatch: OnMismatch = "error",
) -> Stream:
    """The dotted names and whole tensors of a model, one at a time, as an engine's `load_weights` takes them.

    Collective, and so is each loop over the result. All ranks get the same names in the same order, also those of
    other pipeline stages. Each tensor is new, and lies on the Backend's device. The result's `metadata()` has the
    names, shapes and dtypes beforehand.

    If a rank leaves its loop early, the ranks that go on get an error. If that rank is `to`, their loops just end.

    Args:
        tree: what this rank has, as for `reshard`: modules, tensors, a tree from `defer`, or `{}` for nothing.
        dtype: convert the floating tensors to this.
        to: the one rank that gets the tensors. The others must loop too, to send theirs, and get no items.
        on_mismatch: as for `save`.
    """
    return Stream(tree, backend, dtype, to, on_mismatch)
