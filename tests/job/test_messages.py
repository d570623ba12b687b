import enum
import gc
import weakref

from fmesh import make_mesh
from fmesh._job import messages


class Axis(enum.StrEnum):
    DP = "dp"


def test_a_mesh_arrives_equal_whether_or_not_the_one_that_was_sent_lives():
    def made():
        return make_mesh((2, 2), ('a "b"', "ü"), ranks=[3, 0, 1, 2], universe="\n")["ü"]

    text = messages.encode([mesh := made(), mesh.root])
    assert text.isascii() and "\n" not in text and messages.decode(text) == [made(), made().root]
    gone = weakref.ref(mesh.universe)
    del mesh
    gc.collect()
    assert gone() is None and messages.decode(text) == [made(), made().root]


def test_axis_names_arrive_as_plain_strings_on_the_rank_that_sent_them_too():
    for mesh in (root := make_mesh((2, 2), (Axis.DP, "tp")), root["tp"]):
        found = messages.decode(messages.encode(mesh))
        assert found == mesh and {type(name) for name in found.axis_names + found.root.axis_names} == {str}
