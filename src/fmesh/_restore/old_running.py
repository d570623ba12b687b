"""Carries out a plan on a source. Every way of loading comes through here."""

import warnings
from collections.abc import Iterable, Sequence

import torch

from fmesh._core.text import name_path, some
from fmesh._formats.lazy.codes import check_casts_keep_scales
from fmesh._formats.lazy.source import LazySource
from fmesh._formats.source import LoadedPart, Part, Source, fill
from fmesh._plan.placement import saved_untied
from fmesh._plan.plan import CPU, Built, Finish, Plan, Wanted, allocate, build
from fmesh._restore.donations import cannot_share, may_overlap, take_donations
from fmesh._sharding.boxes import box_shape, slices, whole
from fmesh._tensors.memory import bytes_of
from fmesh._tensors.subclasses import storages_of


class LocatedPlan:
    """A plan whose boxes are known to be in the files. Making one allocates nothing and changes nothing."""

    def __init__(self, source: Source, plan: Plan) -> None:
        self.source, self.plan = source, plan
        if isinstance(source, LazySource):
            check_casts_keep_scales(source, plan.wanted)
        self._overlapping = may_overlap(plan)
        self._parts = source.locate(plan.wanted)
        others = source.locate([check.other for check in plan.equality_checks])
        self._unchecked = list(zip(plan.equality_checks, others, strict=True))

    def check_ties(self) -> None:
        """Reads what was saved apart but is tied now, and changes nothing. A second call has nothing left to do."""
        checks, self._unchecked = self._unchecked, []
        for (index, other), parts in checks:
            first = self.plan.wanted[index]
            if not self._holds(self._read(first, self._parts[index]), other, parts):
                raise saved_untied(self.plan.subject, other.path, first.path)

    def run(self, finish: Finish) -> Built:
        self.check_ties()
        wanted, donated = self.plan.wanted, take_donations(self.plan)
        self._copy_what_would_be_overwritten(donated.values())
        data = [donated[index] if index in donated else allocate(each) for index, each in enumerate(wanted)]
        # Tensors that may share memory are read one at a time, or one could spoil another's checksum.
        alone = set(self._overlapping)
        for batch in ([index for index in range(len(wanted)) if index not in alone], *([index] for index in alone)):
            fill(self.source, [wanted[i] for i in batch], [self._parts[i] for i in batch], [data[i] for i in batch])
        for index in sorted(alone):
            if not self._holds(data[index], wanted[index], self._parts[index]):
                raise cannot_share(self.plan, wanted[index].path)
        return build(self.plan, data, finish)

    def _copy_what_would_be_overwritten(self, donated: Iterable[torch.Tensor]) -> None:
        """A tree that is a source may hold the target's own tensors, as when layers change places."""
        if not isinstance(self.source, LazySource):
            return
        storages = storages_of(donated)

        def safe(part: Part) -> Part:
            if not (isinstance(part, LoadedPart) and isinstance(part.data, torch.Tensor)):
                return part
            if part.data.untyped_storage() not in storages:
                return part
            return LoadedPart(part.data.detach()[slices(part.box)].clone(), whole(box_shape(part.box)), part.target)

        self._parts = [list(map(safe, parts)) for parts in self._parts]

    def _read(self, wanted: Wanted, parts: Sequence[Part]) -> torch.Tensor:
        saved = allocate(Wanted(wanted.array, wanted.region, wanted.shape, CPU, wanted.path, wanted.cast_to))
        fill(self.source, [wanted], [parts], [saved])
        return saved

    def _holds(self, tensor: torch.Tensor, wanted: Wanted, parts: Sequence[Part]) -> bool:
        """Whether a tensor now has the very bytes of a saved box."""
        return bytes_of(self._read(wanted, parts)) == bytes_of(tensor)


def warn_of_dropped(plan: Plan) -> None:
    """For a public function to call once it has its result."""
    if plan.dropped:
        warnings.warn(
            f"`like` has {some(list(map(name_path, plan.dropped)))}, which was not saved, so the result lacks it: "
            "a part of `like` without tensors stands for whatever was saved there. To keep the value in `like`, "
            "name it in restore's `skip`.",
            stacklevel=3,
        )
