"""A restore's plan is a value: it is made without a file or a job, and says which box of which array is wanted."""

import torch

from fmesh import NamedSharding, P, make_mesh
from fmesh._outline.nodes import Keeps, Outline
from fmesh._outline.scan import scan_tree
from fmesh._plan.like import read_like
from fmesh._plan.match import make_plan
from fmesh._plan.plan import CPU, FillOptions, JobRank
from fmesh._tree.selection import Selection

from harness import grid

MESH = make_mesh((64, 64), ("dp", "tp"))
READER = JobRank(rank=64 * 3 + 5, world_size=MESH.size, device=CPU)


class InMemory(Outline):
    identity = location = "memory"
    keeps = Keeps(ranks=True, key_types=True, empty_containers=True, ties=True)

    def __init__(self, root):
        self.root = root


def plan(outline, like, skip=(), **options):
    return make_plan(outline, read_like(like, READER), FillOptions(skips=Selection(skip), **options))


def test_a_plan_lists_the_boxes_and_what_is_left_over():
    tied = grid(4)
    saved = {"w": grid(128, 640), "a": tied, "b": tied, "skipped": grid(1), "left": grid(1), "step": 7}
    outline, own = InMemory(scan_tree(saved, 0, 1).root), torch.zeros(4)
    like = {"w": NamedSharding(MESH, P("dp", "tp")), "a": own, "b": own, "step": 0}
    found = plan(outline, like, ["skipped"], donate=True)
    assert [(each.path, each.array.name, each.region) for each in found.wanted] == [
        (("w",), "w", (((6, 8),), ((50, 60),))),
        (("a",), "a", (((0, 4),),)),
    ]
    assert [each.into is own for each in found.wanted] == [False, True]
    assert (found.meshes, found.uncovered) == ([MESH], [outline.root.children["left"]])
    assert not own.any()


def test_equal_arguments_give_equal_plans():
    outline = InMemory(scan_tree({"w": grid(128, 64), "rest": [1, grid(2)]}, 0, 1).root)
    first, second, other = (
        plan(outline, {"w": NamedSharding(MESH, P(axis)), "rest": None}) for axis in ("dp", "dp", "tp")
    )
    assert first == second != other
