"""A host copy of a scanned tree, so that training can go on while it is written."""

from fmesh._state.scan import ArrayLeaf, Leaf, PerRankLeaf, Scan
from fmesh._tensors.memory import Data, host_copy


def take_snapshot(scan: Scan) -> Scan:
    copies: dict[str, Data] = {}
    leaves: list[Leaf] = []
    for leaf in scan.leaves:
        if isinstance(leaf, PerRankLeaf):
            leaf = PerRankLeaf(leaf.path, leaf.node, take_snapshot(leaf.inner))
        elif isinstance(leaf, ArrayLeaf):
            if leaf.node.name not in copies:
                copies[leaf.node.name] = host_copy(leaf.data)
            leaf = ArrayLeaf(leaf.path, leaf.node, copies[leaf.node.name], leaf.is_outside)
        leaves.append(leaf)
    return Scan(scan.root, leaves)
