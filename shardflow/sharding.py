"""What a `sharding_filter` has been told, and which instance that makes it."""

from dataclasses import dataclass, replace
from operator import index
from typing import Self

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

__all__ = ["DEFAULT", "DISTRIBUTED", "MULTIPROCESSING", "SHARDING_PRIORITIES", "Sharding", "refuse_overlap"]

DEFAULT = SHARDING_PRIORITIES.DEFAULT
DISTRIBUTED = SHARDING_PRIORITIES.DISTRIBUTED
MULTIPROCESSING = SHARDING_PRIORITIES.MULTIPROCESSING


@dataclass(frozen=True)
class Sharding:
    """`applied` holds `(group, instances, instance)` in order of priority. `only` is the one group to heed."""

    only: int | None = None
    applied: tuple[tuple[int, int, int], ...] = ()

    def heeds(self, group: int) -> bool:
        return self.only is None or self.only == group

    def apply(self, instances: int, instance: int, group: int) -> Self:
        if not 0 <= index(instance) < index(instances):
            raise ValueError(f"instance_id({instance}) must be at least 0 and below num_of_instances({instances})")
        others = self.without(group).applied
        if any((other == DEFAULT) != (group == DEFAULT) for other, _, _ in others):
            raise RuntimeError("a sharding_filter cannot mix the DEFAULT group with DISTRIBUTED or MULTIPROCESSING")
        return replace(self, applied=tuple(sorted([*others, (int(group), index(instances), index(instance))])))

    def without(self, group: int) -> Self:
        return replace(self, applied=tuple(entry for entry in self.applied if entry[0] != group))

    def place(self) -> tuple[int, int]:
        """The number of instances, and which one this is."""
        total, place = 1, 0
        for group, instances, instance in self.applied:
            if self.heeds(group):
                total, place = total * instances, place * instances + instance
        return total, place


def refuse_overlap(heeded: list[int | None]) -> None:
    """`heeded` has the group that each filter on one path heeds, or None for all."""
    if len(heeded) > 1 and (None in heeded or len(set(heeded)) < len(heeded)):
        raise RuntimeError(
            "two sharding_filters on one path would shard twice and lose records;"
            " remove one, or give each its own sharding_group_filter"
        )
