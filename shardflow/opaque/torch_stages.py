"""torch's own stages as shardflow's, from the last `batch` on."""

from collections.abc import Callable
from typing import Any

from torch.utils.data.datapipes import iter as torch_pipes


def from_last_batch(pipe: Any, adopt: Callable[[Any], Any]) -> Any:
    """The same stages on `adopt` of the batch's input. None if `pipe` is not a batch, or known stages behind one."""
    kind = type(pipe)
    if kind is torch_pipes.Batcher:
        return adopt(pipe.datapipe).batch(pipe.batch_size, pipe.drop_last, pipe.wrapper_class)
    behind_batch = torch_pipes.Mapper, torch_pipes.Collator, torch_pipes.Filter, torch_pipes.Shuffler
    if kind not in behind_batch or (batches := from_last_batch(pipe.datapipe, adopt)) is None:
        return None
    if kind is torch_pipes.Shuffler:
        return batches.shuffle(buffer_size=pipe.buffer_size).set_shuffle(pipe._enabled)
    if kind is torch_pipes.Filter:
        return batches.filter(pipe.filter_fn, pipe.input_col)
    return batches.map(pipe.fn, pipe.input_col, pipe.output_col)
