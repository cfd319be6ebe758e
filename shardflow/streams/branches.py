"""What streams that merge several branches have in common."""

from collections.abc import Sequence

from shardflow.block import Batches, Block, Objects
from shardflow.streams.stream import Stream, Traits


def total_length(branches: Sequence[Stream]) -> int | None:
    lengths = [branch.traits.length for branch in branches]
    return None if None in lengths else sum(length or 0 for length in lengths)


def combined(branches: Sequence[Stream]) -> Traits:
    """The traits of all the branches' records together, but for their number."""
    traits = [branch.traits for branch in branches]
    extents = [each.extent for each in traits]
    schemas = [each.schema for each in traits]
    alike = all(schema is not None and schema.equals(schemas[0]) for schema in schemas)
    return Traits(
        batched=all(each.batched for each in traits),
        extent=None if None in extents else sum(extent or 0 for extent in extents),
        record_bytes=max((each.record_bytes or 0 for each in traits), default=0) or None,
        schema=schemas[0] if schemas and alike else None,
        salt=max((each.salt for each in traits), key=len, default=()),
        scattered=any(each.scattered for each in traits),
        varies=any(each.varies for each in traits),
        endless=any(each.endless for each in traits),
    )


def adopt(block: Block, branches: Sequence[Stream], number: int, merged: Traits) -> Block:
    """A block of one branch as part of the whole: its positions follow those of the earlier branches."""
    if merged.schema is None and any(branch.traits.schema is not None for branch in branches):
        # Else a batch would collate as columns or as Python values by which branches it happened to draw on.
        block = _as_objects(block)
    return block.moved(None if merged.extent is None else sum(each.traits.extent or 0 for each in branches[:number]))


def _as_objects(block: Block) -> Block:
    if isinstance(block, Batches):
        return Batches(_as_objects(block.members), block.offsets, block.wrapper)
    return Objects(block.records(), block.positions)
