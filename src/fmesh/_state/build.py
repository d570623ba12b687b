"""The planned result of a load: which blocks to read, and how to build the tree around them."""

from typing import Any, Protocol

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._binding.backend import Backend
from fmesh._binding.bound import bound_mesh, device_mesh_for
from fmesh._checkpoint.formats.native.source import Fill
from fmesh._core.errors import CheckpointError
from fmesh._mesh.mesh import Mesh
from fmesh._sharding.boxes import Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._state.outline import Array
from fmesh._tensors.dtypes import TORCH_DTYPES, numpy_dtype
from fmesh._tensors.memory import bytes_of
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import trusted_shard
from fmesh._tensors.views import with_flags
from fmesh._torch.dtensor import DTensorMaker
from fmesh._tree.containers import Shell

CPU = torch.device("cpu")


@attrs.define(eq=False)
class Read:
    """One block of one array. Tied leaves share a Read."""

    name: str
    form: Array
    fill: Fill | None
    """None on a rank outside the mesh."""
    shape: Shape
    device: torch.device
    data: torch.Tensor | None = None
    """Set beforehand if the block goes into donated memory."""
    twins: tuple[tuple[Fill, str], ...] = ()
    """Other saved arrays that must be equal to this one, each with the error if it is not."""

    def _allocate(self, device: torch.device) -> torch.Tensor:
        if self.form.is_tensor:
            return torch.empty(self.shape, dtype=TORCH_DTYPES[self.form.dtype], device=device)
        return torch.empty(self.form.nbytes, dtype=torch.uint8, device=CPU)

    def run(self) -> torch.Tensor:
        data = self.data = self._allocate(self.device) if self.data is None else self.data
        if self.fill is not None:
            self.fill(data)
            self.fill = None
            for fill, complaint in self.twins:
                if not self.holds(fill):
                    raise CheckpointError(complaint)
        return data

    def holds(self, fill: Fill) -> bool:
        """Whether the block's memory now has the very bytes that `fill` reads."""
        fill(saved := self._allocate(CPU))
        return self.data is not None and bytes_of(saved) == bytes_of(self.data)


class Builder:
    """With a Backend, sharded tensors become DTensors and meshes are bound. Without, they stay unbound."""

    def __init__(self, backend: Backend | None) -> None:
        self.backend = backend
        self.maker = DTensorMaker()
        self.built: dict[tuple[Any, ...], Any] = {}
        self._homes: dict[int, DeviceMesh] = {}

    def home(self, mesh: Mesh[Any], backend: Backend) -> DeviceMesh:
        if id(mesh) not in self._homes:
            self._homes[id(mesh)] = device_mesh_for(mesh, backend)
        return self._homes[id(mesh)]


class Result(Protocol):
    def build(self, builder: Builder) -> Any: ...


@attrs.define
class Constant:
    value: Any

    def build(self, builder: Builder) -> Any:
        return self.value


@attrs.define
class Donated:
    read: Read
    given: Any

    def build(self, builder: Builder) -> Any:
        self.read.run()
        return self.given


@attrs.define
class Fresh:
    read: Read
    form: Array
    sharding: NamedSharding | None
    rank: int
    home: DeviceMesh | None

    def build(self, builder: Builder) -> Any:
        key = self.read, self.form.kind, self.form.requires_grad
        built = builder.built.get(key)
        if built is None:
            built = builder.built[key] = self._wrap(self.read.run(), builder)
        return built

    def _wrap(self, data: torch.Tensor, builder: Builder) -> Any:
        form, sharding, backend = self.form, self.sharding, builder.backend
        if form.kind == "bytes":
            return data.numpy().tobytes()
        if form.kind == "ndarray":
            return data.numpy().view(numpy_dtype(form.dtype)).reshape(form.shape)
        if sharding is not None and backend is not None:
            home = builder.home(sharding.mesh, backend) if self.home is None else self.home
            data = builder.maker.make(data, home, sharding, form.shape)
        data = with_flags(data, parameter=form.kind == "parameter", requires_grad=form.requires_grad)
        if sharding is not None and backend is None:
            return trusted_shard(data, sharding, form.shape, self.rank, None)
        return data


@attrs.define
class Bound:
    mesh: Mesh[Any]

    def build(self, builder: Builder) -> Any:
        return self.mesh if builder.backend is None else bound_mesh(self.mesh, builder.backend)


@attrs.define
class Own:
    inner: Result
    over: Mesh[Any] | None

    def build(self, builder: Builder) -> Any:
        return PerRank(self.inner.build(builder), self.over)


@attrs.define
class Filled:
    shell: Shell
    children: list[Result]
    attributes: Result | None = None

    def build(self, builder: Builder) -> Any:
        shell, children = self.shell, [child.build(builder) for child in self.children]
        if self.attributes is None or (shell.attributes is None and shell.cls is not dict):
            return shell.fill(children)
        attributes = self.attributes.build(builder)
        if shell.cls is dict:
            return shell.fill(children) | attributes
        return attrs.evolve(shell, attributes=attributes).fill(children)
