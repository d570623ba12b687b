"""Every private torch name and behaviour that fmesh relies on. A new torch should fail here first."""

import importlib
import inspect
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import fmesh
from fmesh._torch import backward, layouts, modules

from harness import TORCH, alone, message_of, run, start_fake
from repository import OWN_NAMES, SOURCE, private_attributes

C10D = "torch.distributed.distributed_c10d"
MODULE_NAMES = {
    C10D: [
        "_world",
        "_get_default_group",
        "_get_default_store",
        "_new_process_group_helper",
        "_resolve_process_group",
        "_unregister_process_group",
    ],
    "torch": ["_foreach_copy_", "_foreach_mul_", "_foreach_norm"],
    "torch._library.effects": ["EffectType"],
    "torch.utils.data.dataloader": ["_BaseDataLoaderIter"],
    "torch.ops": ["_c10d_functional"],
    "torch._subclasses.fake_tensor": ["FakeTensor", "unset_fake_temporarily"],
    "torch.utils._python_dispatch": ["_disable_current_modes"],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    "torch.distributed._composable_state": ["_module_state_mapping"],
    "torch.nn.utils.parametrizations": ["_WeightNorm"],
    "torch._C": ["_disabled_torch_function_impl", "_functorch", "_current_graph_task_id"],
    "torch.autograd.graph": ["_engine_run_backward"],
    "torch.distributed._functional_collectives": ["AsyncCollectiveTensor", "_are_we_tracing"],
    "torch.distributed._local_tensor": ["enabled_local_tensor_mode"],
    "torch.distributed._mesh_layout": ["_MeshLayout"],
    "torch.distributed._shard.sharded_tensor.api": ["ShardedTensorBase"],
    "torch.distributed.tensor._dtensor_spec": ["DTensorSpec", "TensorMeta"],
    "torch.distributed.tensor._redistribute": [
        "_TransformInfo",
        "_gen_transform_infos",
        "clear_redistribute_planner_cache",
    ],
    "torch.distributed.tensor.debug": ["_clear_sharding_prop_cache"],
    "torch.distributed.tensor.placement_types": ["_StridedShard"],
}
# Name: (module, whether this torch must have it).
CONDITIONAL_NAMES = {
    "_FlatLayout": ("torch.distributed._mesh_layout", TORCH >= (2, 13)),
    "_use_torchcomms_enabled": (C10D, "torchcomms" in inspect.getsource(dist.distributed_c10d)),
    "_nccl2_device": (C10D, TORCH >= (2, 16)),
    "_cuda_hasPrimaryContext": ("torch._C", torch.version.cuda is not None),
}
MESH_FIELDS = [
    "_coordinate_on_dim",
    "_device_type",
    "_dim_group_names",
    "_flatten_mapping",
    "_flatten_rank_map",
    "_get_slice_mesh_layout",
    "_hash",
    "_init_one_process_group",
    "_is_current_rank_part_of_mesh",
    "_layout",
    "_mesh_dim_names",
    "_pg_registry",
    "_rank",
    "_rank_map",
    "_root_mesh",
    "_sym_get_coordinate",
    "_thread_id",
]
NEWER_MESH_FIELDS = ["_preserve_rank_order"]
DTENSOR_FIELDS = ["_local_tensor", "_spec"]
SPEC_FIELDS = ["mesh", "placements", "tensor_meta", "shard_order", "use_strided_shard_as_shard_order"]
GROUP_FIELDS = ["_device_types", "_get_backend", "_set_group_desc", "bound_device_id"]
OPTIONS_FIELDS = ["_timeout"]
RNN_FIELDS = ["_flat_weight_refs", "_init_flat_weights", "_non_persistent_buffers_set"]
FSDP_FIELDS = ["_get_fsdp_state", "_fsdp_param_groups", "_fsdp_param_group"]
UNTYING_NAMES = ["_module_info", "_unsharded_inner_tensors", "_reset_sharded_params", "_init_mp_dtypes"]
NEWER_UNTYING_NAMES = ["_orig_param_uid", "_init_reduce_scatter_param_order"]
PRIVATE_NCCL_FIELDS = ["_start_coalescing", "_end_coalescing", "_register_backend", "_set_default_backend"]
GATHER_FIELDS = ["_all_gather_result", "_to_sharded"]
LOADER_FIELDS = ["_iterator", "_get_iterator", "next_iter_state"]
NODES_LOADER_FIELDS = ["_it", "_iter_for_state_dict", "_next_iter_state_dict"]
ZERO_FIELDS = ["_overlap_with_ddp"]
ZERO_FIELDS += [f"_optimizer_{verb}state_dict_{time}_hooks" for verb in ("", "load_") for time in ("pre", "post")]
LOADING_FIELDS = [
    (torch.nn.Identity(), ["_load_from_state_dict", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"]),
    (torch.ones(1), ["_base", "_version"]),
]


def test_the_lists_cover_the_source():
    listed = {part for module, names in MODULE_NAMES.items() for part in (*module.split("."), *names)}
    listed.update(CONDITIONAL_NAMES, MESH_FIELDS, NEWER_MESH_FIELDS, DTENSOR_FIELDS, GROUP_FIELDS, OPTIONS_FIELDS)
    listed.update(RNN_FIELDS, FSDP_FIELDS, ["_make_wrapper_subclass", "_schema", "_to_copy", "_unsafe_view"])
    listed.update(GATHER_FIELDS, *(names for _, names in LOADING_FIELDS), ["_optimizer_load_state_dict_pre_hooks"])
    listed.update(LOADER_FIELDS, NODES_LOADER_FIELDS, ZERO_FIELDS, UNTYING_NAMES, NEWER_UNTYING_NAMES)
    listed.update(PRIVATE_NCCL_FIELDS, ["_set_sequence_number_for_group", "_linalg_check_errors", "_current_frames"])
    used = set().union(*map(private_attributes, (SOURCE / "_torch").glob("*.py")))
    assert used - OWN_NAMES <= listed


def test_the_names_exist():
    wanted = [(module, name) for module, names in MODULE_NAMES.items() for name in names]
    wanted += [(module, name) for name, (module, needed) in CONDITIONAL_NAMES.items() if needed]
    assert [pair for pair in wanted if not hasattr(importlib.import_module(pair[0]), pair[1])] == []
    parameters = list(inspect.signature(dist.distributed_c10d._new_process_group_helper).parameters)
    assert parameters[:6] == ["group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name"]
    assert {"backend_options", "timeout", "device_id", "group_desc"} < set(parameters)


def test_newer_torch_pickles_a_field_of_tensors_that_older_torch_refuses():
    state = importlib.import_module("torch.distributed.checkpoint.metadata").TensorProperties().__getstate__()
    assert state[5:] == (None,) if TORCH >= (2, 16) else state[5:] in ((), (None,))


def test_the_ends_of_a_backward_are_found_from_its_thread_and_from_another_as_on_a_gpu():
    x, found = torch.ones(1, requires_grad=True), []
    with ThreadPoolExecutor(1) as pool:
        (loss := x * 2).register_hook(lambda _: found.append(backward.ends_of_backward()))
        loss.register_hook(lambda _: found.append(pool.submit(backward.ends_of_backward).result()))
        loss.backward(retain_graph=True)
        loss.backward(inputs=[x], retain_graph=True)
        torch.autograd.grad(loss, x)
    assert [list(map(id, ends)) for ends in found] == [[id(loss)]] * 2 + [[id(loss), id(x)]] * 4


def test_the_fields_of_modules_exist():
    assert not [name for name in RNN_FIELDS if not hasattr(torch.nn.GRU(1, 1), name)]

    def job():
        start_fake(2)
        model = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        return [(each.sharded_param.shape, each.offload_to_cpu) for each in modules._fsdp_parameters(model)]

    assert alone(job) == [((2, 2), False), ((2,), False)]


def test_the_fields_that_loading_in_place_needs_exist():
    assert not [name for owner, names in LOADING_FIELDS for name in names if not hasattr(owner, name)]
    assert "_optimizer_load_state_dict_pre_hooks" in inspect.getsource(torch.optim.Optimizer.load_state_dict)

    def job():
        start_fake(2)
        (group,) = modules._fsdp_groups([fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))])
        source = inspect.getsource(type(group.fsdp_params[0]))
        assert "self._unsharded_param =" in source and "self._sharded_post_forward_param =" in source
        return [name for name in GATHER_FIELDS if not hasattr(group, name)]

    assert alone(job) == []


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_the_fields_of_torchdatas_loaders_exist():
    assert not [name for name in LOADER_FIELDS if not hasattr(StatefulDataLoader([1]), name)]
    assert not [name for name in NODES_LOADER_FIELDS if not hasattr(nodes.Loader(nodes.IterableWrapper([1])), name)]


def test_a_loader_of_nodes_still_ignores_a_state_if_it_has_given_one_before_it_starts():
    loader = nodes.Loader(nodes.IterableWrapper(range(3)))
    loader.state_dict()
    loader.load_state_dict({"root": {"_num_yielded": 2}, "num_yielded": 2})
    assert list(loader) == [0, 1, 2]


def test_the_fields_of_a_zero_redundancy_optimizer_exist():
    def job(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        zero = ZeroRedundancyOptimizer(torch.nn.Linear(1, 1).parameters(), torch.optim.SGD)
        assert type(zero).__module__ == "torch.distributed.optim.zero_redundancy_optimizer"
        return [name for name in ZERO_FIELDS if not hasattr(zero, name)]

    assert run(1, job) == [[]]


def test_the_names_that_untying_needs_exist():
    from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

    source = inspect.getsource(_fsdp_param) + inspect.getsource(_fsdp_param_group)
    wanted = UNTYING_NAMES + (NEWER_UNTYING_NAMES if TORCH >= (2, 16) else [])
    assert [name for name in wanted if f"self.{name}" not in source] == []


def test_the_names_that_a_links_nccl_group_needs_exist():
    assert [name for name in PRIVATE_NCCL_FIELDS if not hasattr(dist.ProcessGroup, name)] == []
    assert not dist.is_nccl_available() or hasattr(dist.ProcessGroupNCCL, "eager_connect_single_device")


def test_the_dispatchers_names_exist():
    assert hasattr(torch.Tensor, "_make_wrapper_subclass") and torch.ops.aten.add_.Tensor._schema.is_mutable


def test_the_fields_exist():
    def job(rank):
        mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("x",))
        tensor = DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
        hash(mesh)
        group = mesh.get_group()
        owners = [
            (mesh, MESH_FIELDS + (NEWER_MESH_FIELDS if TORCH >= (2, 15) else [])),
            (tensor, DTENSOR_FIELDS),
            (tensor._spec, SPEC_FIELDS),
            (group, GROUP_FIELDS),
            (group._get_backend(torch.device("cpu")).options, OPTIONS_FIELDS),
        ]
        return [name for owner, names in owners for name in names if not hasattr(owner, name)]

    assert run(1, job) == [[]]


def test_our_root_has_the_fields_of_torchs_own():
    def job():
        start_fake(12, rank=5)
        shape, names = (2, 1, 6), ("a", "b", "c")
        theirs = init_device_mesh("cpu", shape, mesh_dim_names=names)
        ours = fmesh.bind(fmesh.make_mesh(shape, names), fmesh.Backend("cpu")).device_mesh
        hash(theirs), hash(ours)
        assert vars(theirs).keys() | {"_is_current_rank_part_of_mesh"} == vars(ours).keys()
        our_own = {"_rank_map", "_flatten_rank_map", "_flatten_mapping", "_dim_group_names", "_pg_registry", "_hash"}
        for name in vars(theirs).keys() - our_own:
            assert getattr(theirs, name) == getattr(ours, name), name

    alone(job)


@pytest.mark.skipif(TORCH < (2, 13), reason="earlier layouts come from torch's constructor")
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 4]), st.sampled_from([1, 2, 3, 4, 6, 8, 12])), max_size=4))
def test_our_flat_layout_is_what_torchs_constructor_makes(factors):
    from torch.distributed._mesh_layout import _FlatLayout

    theirs = _FlatLayout(*zip(*factors or [(1, 0)], strict=True))
    assert vars(layouts.to_torch([tuple(factors)])[0]) == vars(theirs)


def test_a_mesh_that_torch_derives_has_the_fields_of_one_that_we_build():
    """Fails if DeviceMesh stops taking its identity from `tolist`, or gains a field that depends on its shape."""

    def job():
        start_fake(8, rank=5)
        bound = fmesh.bind(fmesh.make_mesh((2, 2, 2), ("a", "b", "c")), fmesh.Backend("cpu"))
        joined = DeviceMesh._concatenate([bound["c"].device_mesh, bound["a"].device_mesh])
        for theirs, ours in [(bound.device_mesh["a", "c"], bound["a", "c"]), (joined, bound["c", "a"])]:
            assert theirs == ours.device_mesh and hash(theirs) == hash(ours.device_mesh)
            assert len(theirs._flatten_rank_map) == 1
            assert vars(theirs).keys() == vars(ours.device_mesh).keys()
            for name in vars(theirs).keys() - {"_rank_map", "_get_slice_mesh_layout"}:
                assert getattr(theirs, name) == getattr(ours.device_mesh, name), name

    alone(job)


def test_only_two_places_in_torch_list_a_rank_map():
    source = inspect.getsource(DeviceMesh)
    assert source.count("_rank_map.tolist()") == sum(
        "_rank_map.tolist()" in inspect.getsource(method)
        for method in (DeviceMesh.__init__, DeviceMesh._sym_get_coordinate)
    )


def test_torch_still_cannot_merge_collectives_on_a_reordered_mesh():
    """When this fails on every supported torch, AnyOrderSlicer can go."""

    def job():
        start_fake(4)
        with mock.patch("fmesh._torch.layouts.torch_can_slice", lambda axes: True):
            mesh = fmesh.bind(fmesh.make_mesh((2, 2), ("a", "b"))["b", "a"], fmesh.Backend("cpu")).device_mesh
        return message_of(KeyError, DTensor.from_local(torch.ones(()), mesh, [Partial()] * 2).full_tensor)

    assert "ascending order" in alone(job)


@pytest.mark.parametrize("name", ["_make_rank_map", "_AnyOrderSlicer", "_is_in_mesh"])
def test_the_names_in_raw_pickles_stay(name):
    assert getattr(fmesh, name) in torch.serialization.get_safe_globals()


def test_torch_still_merges_an_uneven_gather_wrongly():
    """When this fails on every supported torch, `merges` can go."""

    def job(rank):
        mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), torch.arange(5.0)
        tensor = torch.distributed.tensor.distribute_tensor(whole, mesh, [Shard(0)] * 2)
        assert tensor.full_tensor().equal(whole)
        mesh._flatten()
        return tensor.full_tensor().equal(whole)

    assert not any(run(4, job))
