"""Keeps a compiled graph from being reused for a DTensor of another global shape.

torch 2.11 to 2.16 guard only on the local shape. With 8 rows and then 7 on 4 ranks, three ranks would keep the graph
for 8 rows, and a gather in it would give wrong data or hang.
"""

from typing import Any

from fmesh._torch.frames import locals_of

_FRAMES_OF_A_DEEP_COPY = 40


def add_if_guarding() -> None:
    """Adds a guard on the global shape if Dynamo is now deep-copying a DTensor's spec to guard on it."""
    caller = locals_of("DTENSOR_SPEC_MATCH", within=_FRAMES_OF_A_DEEP_COPY)
    if caller is None:
        return
    from torch.fx.experimental.symbolic_shapes import is_concrete_int  # This is slow to import, but Dynamo already has.

    builder, guard = caller["self"], caller["guard"]
    traced = builder.check_fn_manager.output_graph.input_source_to_sizes_strides[guard.originating_source.base]["size"]
    # Dynamo does guard on the sizes that it left symbolic, so a graph for dynamic shapes is still reused.
    fixed = {dim: int(size) for dim, size in enumerate(traced) if size is not None and is_concrete_int(size)}

    def has_traced_shape(spec: Any) -> bool:
        shape = spec.tensor_meta.shape
        return len(shape) == len(traced) and all(shape[dim] == size for dim, size in fixed.items())

    reason = f"{guard.name} has the global sizes {fixed}, by dim"
    builder.get_guard_manager(guard).add_lambda_guard(has_traced_shape, [reason], guard.user_stack)
