"""The sample sort of one tensor that is spread over the ranks."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch

from shardflow.distributed.tensor_exchange import TensorExchange
from shardflow.sort.splitters import (
    SAMPLES_PER_BUCKET,
    deal_contiguous,
    sample_count,
    sample_rows,
    splitter_places,
)

type Values = Any
"""A NumPy array on the CPU, whose vectorised sort is ten times as fast as torch's, and a tensor elsewhere."""

# Each dtype that can be sorted, and one that holds all its values and that NumPy and every device sort quickly.
_SORTED_AS = {
    **{dtype: dtype for dtype in (torch.int32, torch.int64, torch.float32, torch.float64)},
    **dict.fromkeys((torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.uint32, torch.uint64), torch.int64),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
    **dict.fromkeys((torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu), torch.float32),
}
_DTYPES = list(_SORTED_AS)
_SIGN_BIT = -(2**63)


def sample_sort(tensor: torch.Tensor, group: Any = None) -> torch.Tensor:
    """Sorts the values of all ranks' 1-D tensors together, and returns this rank's range of them.

    Rank 0 gets the smallest. Of N values each of W ranks gets `N // W`, and the first `N % W` one more; NaN comes last.
    The result has the input's dtype and device and no gradient, and the input is left as it was. Any rank's tensor may
    be empty. Every member of `group` must call this; with no process group it sorts the one tensor.
    """
    exchange = TensorExchange(group, tensor.device if isinstance(tensor, torch.Tensor) else torch.device("cpu"))
    lengths, dtype = _agree(tensor, exchange)
    values = _sortable_copy(tensor.detach().to(dtype))
    if exchange.size > 1 and any(lengths):
        samples = _sorted(_gather_samples(values, lengths, exchange))
        if not isinstance(values, np.ndarray):
            values = _sorted(values)
        sizes = _partition(values, samples, (splitter_places(len(samples), exchange.size) + 1).tolist())
        values = _sorted(_send(values, sizes, _sizes_due(sizes, exchange), exchange))
        values = _even_out(values, exchange)
    else:
        values = _sorted(values)
    result = _as_tensor(values)
    return (result ^ _SIGN_BIT).view(dtype) if dtype == torch.uint64 else result.to(dtype)


def _agree(tensor: Any, exchange: TensorExchange) -> tuple[list[int], torch.dtype]:
    """Every rank's length, and their dtype. One rank's bad argument is an error on all."""
    is_tensor = isinstance(tensor, torch.Tensor)
    real = is_tensor and tensor.dtype in _SORTED_AS and tensor.layout == torch.strided
    facts = [[tensor.numel(), tensor.ndim, _DTYPES.index(tensor.dtype)] if real else [0, 1, -1]]
    if exchange.size > 1:
        facts = exchange.gather(torch.tensor(facts[0], device="cpu"), [3] * exchange.size).view(-1, 3).tolist()
    if not real:
        found = f"a {tensor.layout} tensor of {tensor.dtype}" if is_tensor else type(tensor).__name__
        raise TypeError(f"sample_sort needs a dense tensor of a real dtype, not {found}")
    for rank, (_, ndim, code) in enumerate(facts):
        if code < 0:
            raise TypeError(f"sample_sort needs a dense tensor of a real dtype, and rank {rank} gave something else")
        if ndim != 1:
            raise ValueError(f"sample_sort needs a 1-D tensor, but rank {rank}'s has {ndim} dimensions; flatten it")
    dtypes = {_DTYPES[code]: rank for rank, (length, _, code) in enumerate(facts) if length}
    if len(dtypes) > 1:
        found = " and ".join(f"{dtype} on rank {rank}" for dtype, rank in dtypes.items())
        raise TypeError(f"sample_sort needs one dtype on all ranks, not {found}")
    return [length for length, _, _ in facts], next(iter(dtypes), tensor.dtype)


def _sortable_copy(tensor: torch.Tensor) -> Values:
    if tensor.dtype == torch.uint64:
        tensor = tensor.view(torch.int64) ^ _SIGN_BIT
    copy = _empty(len(tensor), _SORTED_AS[tensor.dtype], tensor.device)
    _as_tensor(copy).copy_(tensor)
    if isinstance(copy, torch.Tensor) and copy.is_floating_point():
        copy.masked_fill_(copy.isnan(), torch.nan)  # CUDA sorts a NaN whose sign bit is set before all numbers
    return copy


def _empty(length: int, dtype: torch.dtype, device: torch.device) -> Values:
    if device.type == "cpu":  # NumPy asks for huge pages, which are much quicker to touch
        return np.empty(length, torch.empty(0, dtype=dtype, device=device).numpy().dtype)
    return torch.empty(length, dtype=dtype, device=device)


def _as_tensor(values: Values) -> torch.Tensor:
    """The same memory. `torch.as_tensor` would copy it to torch's default device."""
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def _sorted(values: Values) -> Values:
    """It may use the memory of `values`."""
    if isinstance(values, np.ndarray):
        values.sort()
        return values
    return values.sort().values


def _gather_samples(values: Values, lengths: list[int], exchange: TensorExchange) -> np.ndarray:
    total, wanted = sum(lengths), SAMPLES_PER_BUCKET * exchange.size
    own = _as_tensor(values[sample_rows(len(values), total, wanted, exchange.rank)])
    return exchange.gather(own, [sample_count(length, total, wanted) for length in lengths]).cpu().numpy()


def _partition(values: Values, samples: np.ndarray, cuts: list[int]) -> list[int]:
    """Groups the values, in place, as `cuts` groups the sorted samples, and gives the groups' sizes.

    An array is halved again and again, which is cheaper than sorting it. A tensor must be sorted already.
    """
    if not cuts or not len(values):
        return [len(values)] + [0] * len(cuts)
    middle = len(cuts) // 2
    cut = cuts[middle]
    below = _count_below(values, samples, cut)
    if isinstance(values, np.ndarray) and 0 < below < len(values):
        values.partition(below)
    lower = _partition(values[:below], samples[:cut], cuts[:middle])
    return lower + _partition(values[below:], samples[cut:], [later - cut for later in cuts[middle + 1 :]])


def _count_below(values: Values, samples: np.ndarray, cut: int) -> int:
    """How many values go with `samples[:cut]`. Those equal to the splitter are divided as the equal samples are."""
    if not cut:
        return 0
    count: Any = np.count_nonzero if isinstance(values, np.ndarray) else torch.count_nonzero
    first, stop = (int(np.searchsorted(samples, samples[cut - 1], side)) for side in ("left", "right"))
    splitter = samples[cut - 1].item()
    if splitter != splitter:
        less, at_most = int(count(values == values)), len(values)
    else:
        less, at_most = int(count(values < splitter)), int(count(values <= splitter))
    return less + (at_most - less) * (cut - first) // (stop - first)


def _sizes_due(sizes: list[int], exchange: TensorExchange) -> list[int]:
    sent, ones = torch.tensor(sizes, device="cpu"), [1] * exchange.size
    exchange.all_to_all(sent, ones, due := torch.empty_like(sent), ones)
    return due.tolist()


def _send(values: Values, sizes: list[int], due: list[int], exchange: TensorExchange) -> Values:
    sent = _as_tensor(values)
    received = _empty(sum(due), sent.dtype, sent.device)
    exchange.all_to_all(sent, sizes, _as_tensor(received), due)
    return received


def _even_out(values: Values, exchange: TensorExchange) -> Values:
    """Moves the ends of each rank's sorted range, so that the ranges have their exact sizes."""
    lengths = exchange.gather(torch.tensor([len(values)], device="cpu"), [1] * exchange.size).tolist()
    sizes, due = [0] * exchange.size, [0] * exchange.size
    *starts, total = accumulate(lengths, initial=0)
    for sender, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        for receiver, _, which in deal_contiguous(start, length, total, exchange.size):
            if sender == exchange.rank:
                sizes[receiver] = which.stop - which.start
            if receiver == exchange.rank:
                due[sender] = which.stop - which.start
    return _send(values, sizes, due, exchange)
