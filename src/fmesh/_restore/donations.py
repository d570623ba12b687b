"""Makes it safe to read into a caller's own tensors: what is refused, what is compared first, and what is dropped."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._outline.nodes import Words
from fmesh._plan.like import Template
from fmesh._plan.placement import saved_untied
from fmesh._plan.plan import CPU, Plan, Wanted
from fmesh._tensors.memory import bytes_of
from fmesh._tensors.overlap import extent_of, is_expanded, overlapping_pairs
from fmesh._tensors.partials import is_partial, share_out
from fmesh._tensors.subclasses import drop_caches, storages_of
from fmesh._torch import modules


class Comparison(NamedTuple):
    """Boxes that will share memory, so their values must agree there. They are checked before any change."""

    wanted: Sequence[Wanted]
    error: CheckpointError
    overlapping: Sequence[torch.Tensor] = ()
    """The tensors that the boxes will go into, if those share only some of their memory. If not, the boxes are tied."""

    def check(self, values: Sequence[torch.Tensor]) -> None:
        first, second = values
        if self.overlapping:
            # The values agree if both are intact after they have been written to memory that overlaps alike.
            first_memory, second_memory = _laid_out_like(self.overlapping)
            first_memory.copy_(first)
            second_memory.copy_(second)
            agree = bytes_of(first_memory) == bytes_of(first) and bytes_of(second_memory) == bytes_of(second)
        else:
            agree = bytes_of(first) == bytes_of(second)
        if not agree:
            raise self.error


def _laid_out_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns tensors in new host memory that overlap just as these do."""
    start = min(each.data_ptr() for each in tensors) // 16 * 16  # Every dtype stays aligned.
    stop = max(each.data_ptr() + extent_of(each) for each in tensors)
    memory = torch.empty(stop - start, dtype=torch.uint8, device=CPU)
    spans = [memory[each.data_ptr() - start :][: extent_of(each)].view(each.dtype) for each in tensors]
    return [span.as_strided(each.shape, each.stride()) for span, each in zip(spans, tensors, strict=True)]


def _on_host(wanted: Wanted) -> Wanted:
    return wanted._replace(device=CPU, stride=None, into=None)


def _cure(template: Template) -> str:
    return f"Clone it in {template.subject}{'' if template.is_target else ', or pass donate=False'}."


def _donated(plan: Plan) -> list[tuple[Wanted, torch.Tensor]]:
    return [(each, each.into) for each in plan.wanted if each.into is not None]


def comparisons_for(plan: Plan, template: Template, words: Words) -> Iterator[Comparison]:
    """Only the values can settle whether shared memory is harmless: `w` and `w.T` may have been saved consistently."""
    for first, second in plan.saved_apart:
        error = saved_untied(template.subject, words, second.path, first.path)
        yield Comparison([_on_host(first), _on_host(second)], error)
    donated = _donated(plan)
    for pair in overlapping_pairs([tensor for _, tensor in donated]):
        (first, _), (second, _) = both = [donated[place] for place in pair]
        others = "its own elements" if first is second else name_path(second.path)
        error = CheckpointError(
            f"{name_path(first.path)} shares memory with {others} in {template.subject}, but was {words.saved} with "
            f"values of its own, so they cannot all be there. {_cure(template)}",
            path=first.path,
        )
        yield Comparison([_on_host(first), _on_host(second)], error, [tensor for _, tensor in both])


def check_donations(plan: Plan, template: Template, words: Words) -> None:
    donated = _donated(plan)
    gathered = modules.gathered_weights() if donated else []
    copies = storages_of(tensor for each in gathered for tensor in each.copies())
    for wanted, tensor in donated:
        if not tensor.is_contiguous() and is_expanded(tensor):
            cause = f"it is expanded, so its elements share memory. {_cure(template)}"
        elif copies and tensor.untyped_storage() in copies:
            cause = (
                "it is a copy that FSDP2 gathered for a forward, as `named_parameters()` gives after one, so the "
                "shards would keep their old values. Take the model's state_dict(), or pass the model itself to "
                f"{words.into}."
            )
        else:
            continue
        raise CheckpointError(f"cannot read into {name_path(wanted.path)}: {cause}", path=wanted.path)


@contextlib.contextmanager
def overwriting_donations(plan: Plan) -> Iterator[None]:
    """A supplier's writes go past torch, so this drops what autograd, subclasses and FSDP2 have kept of the tensors.

    It fills a Partial DTensor as if it were replicated, which is put right afterwards.
    """
    tensors = [tensor for _, tensor in _donated(plan)]
    gathered = modules.gathered_weights() if tensors else []
    storages = storages_of(tensors) if gathered else set()
    stale = [each for each in gathered if not storages.isdisjoint(storages_of(each.shards()))]
    for tensor in plan.donors:
        drop_caches(tensor)
    torch.autograd.graph.increment_version([*tensors, *plan.donors])
    try:
        yield
        for tensor in filter(is_partial, plan.donors):
            share_out(tensor)
    finally:  # The supplier may be reading from these very copies, so they are freed only once it has stopped.
        for each in stale:
            each.drop()
