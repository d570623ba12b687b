"""The forms in a document, as JSON. Meshes are in a table of their own, and referred to by number."""

from collections.abc import Callable
from typing import Any

from fmesh._checkpoint.formats.json_text import checked_shape, require
from fmesh._mesh.mesh import Mesh
from fmesh._sharding.holders import check_ndim
from fmesh._sharding.spec import NamedSharding, P, written
from fmesh._state.forms import (
    CONTAINERS,
    FACTORIES,
    VALUE,
    ArrayForm,
    ContainerForm,
    Form,
    PerRankForm,
    ValueForm,
    mesh_of,
)
from fmesh._tensors.dtypes import TORCH_DTYPES, numpy_dtype


def form_to_json(form: Form, number_of: Callable[[Mesh[Any]], int]) -> dict[str, Any]:
    if isinstance(form, ValueForm):
        return {"is": "value"}
    if isinstance(form, ContainerForm):
        return {"is": form.kind} | ({} if form.setting is None else {"setting": form.setting})
    mesh = mesh_of(form)
    data: dict[str, Any] = {} if mesh is None else {"mesh": number_of(mesh)}
    if isinstance(form, PerRankForm):
        return {"is": "per_rank"} | data
    if form.sharding is not None:
        data["spec"] = written(form.sharding.spec)
    if form.kind == "BytesIO":
        data["position"] = form.position
    return {"is": form.kind, "dtype": form.dtype, "shape": form.shape, "requires_grad": form.requires_grad} | data


def form_from_json(data: dict[str, Any], mesh_at: Callable[[object], Mesh[Any]]) -> Form:
    kind, setting = data["is"], data.get("setting")
    mesh = mesh_at(data["mesh"]) if "mesh" in data else None
    if kind == "value":
        return VALUE
    if kind == "per_rank":
        return PerRankForm(mesh)
    if kind in CONTAINERS:
        is_maxlen = kind == "deque" and type(setting) is int and 0 <= setting < 1 << 62
        require(setting is None or is_maxlen or (kind == "defaultdict" and setting in FACTORIES), f"a bad {kind}")
        return ContainerForm(kind, setting)
    shape, dtype, requires_grad = checked_shape(data["shape"]), data["dtype"], data["requires_grad"]
    if kind not in ("tensor", "parameter"):
        is_bytes = kind in ("bytes", "BytesIO") and dtype == "uint8" and len(shape) == 1
        require(is_bytes or (kind == "ndarray" and numpy_dtype(dtype).str == dtype), f"a bad {kind}")
        position = data.get("position", 0)
        require(type(position) is int and 0 <= position < 1 << 53, f"a bad {kind}")
        return ArrayForm(kind, dtype, shape, position=position)
    differentiable = TORCH_DTYPES[dtype].is_floating_point or TORCH_DTYPES[dtype].is_complex
    require(requires_grad is False or (requires_grad is True and differentiable), f"a bad {kind}")
    sharding = None if mesh is None else NamedSharding(mesh, P(*data["spec"]))
    if sharding is not None:
        check_ndim(sharding, shape)
    return ArrayForm(kind, dtype, shape, requires_grad, sharding)
