"""torch's ZeroRedundancyOptimizer, in which each parameter's state lies on one rank, its owner.

Every rank gives an entry for every parameter, and only the owner's has the key "state". The union of the ranks' trees
is then what a plain optimizer stores, and no rank ever holds more than its own part.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from fmesh._objects.optimizers import (
    OTHER,
    NamedParameter,
    OptimizerMember,
    as_entries,
    group_options,
    is_packed,
    load_entries,
    options_of,
)
from fmesh._torch.modules import loads_as_torch_does
from fmesh._torch.zero import has_state_hooks, overlaps_with_ddp


def _check_is_supported(zero: Any) -> None:
    if overlaps_with_ddp(zero):
        raise ValueError(
            "with overlap_with_ddp=True, its state lies in a functional optimizer that can neither give nor take it. "
            "Make it with overlap_with_ddp=False"
        )
    if has_state_hooks(zero):
        raise ValueError(
            "each rank's part goes through its inner optimizer, so its own state-dict hooks would not run. Register "
            "them on its `optim`"
        )
    if zero.parameters_as_bucket_view and any(each.is_meta for group in zero.param_groups for each in group["params"]):
        raise ValueError(
            "with parameters_as_bucket_view=True, its buckets would stay on the meta device. Give the model memory "
            "before you make the optimizer"
        )


class ZeroMember(OptimizerMember):
    def __init__(self, zero: Any) -> None:
        _check_is_supported(zero)
        self._inner = zero.optim
        super().__init__(zero, self._inner.state_dict())
        if not is_packed(self._inner, self.state):
            raise ValueError(f"the state of its {type(self._inner).__name__} is not in torch's layout")
        self._owned = {id(each) for group in self._inner.param_groups for each in group["params"]}

    def ranks(self) -> Sequence[int]:
        """Returns the ranks that share the state between them."""
        return sorted(dist.get_process_group_ranks(self.given.process_group))

    def owns(self, named: NamedParameter) -> bool:
        return id(named.parameter) in self._owned

    def _entries(self, packed: Any, names: Mapping[int, NamedParameter]) -> dict[str, Any]:
        self._own_groups = [[names[id(each)].name for each in group["params"]] for group in self._inner.param_groups]
        own = as_entries(self._inner, packed, self._own_groups)
        # A scheduler sets the outer options, which reach the inner optimizer only at the next step.
        pairs = zip(packed["param_groups"], self.given.param_groups, strict=True)
        groups = [inner | outer | {"params": range(len(outer["params"]))} for inner, outer in pairs]
        entries = as_entries(self.given, {"state": {}, "param_groups": groups}, self.groups)
        for name, entry in entries.items():
            if name in own:
                entry["state"] = own[name]["state"]
            else:
                del entry["state"]
        return entries | ({OTHER: own[OTHER]} if OTHER in own else {})

    @property
    def has_own_loading(self) -> bool:
        return not loads_as_torch_does(self._inner)

    def load(self, state: Any) -> None:
        """A rank that owns nothing of a group still gets its options, since its scheduler goes on from them."""
        for outer, inner in zip(self.given.param_groups, self._inner.param_groups, strict=True):
            inner.update(options_of(outer))
        load_entries(self._inner, self._own_groups, state, [group_options(state, names) for names in self.groups])
        for outer, inner in zip(self.given.param_groups, self._inner.param_groups, strict=True):
            outer.update(options_of(inner))
