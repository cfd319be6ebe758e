"""Seeds as pure functions of where they are used. Saved states depend on every value here staying as it is."""

import ctypes
import hashlib
import json
import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardflow.block import Indices

_GOLDEN = 0x9E3779B97F4A7C15
_MAX_TABLED = 1 << 22
_FEISTEL_ROUNDS = 6
_TWISTER_BYTES = 4 * 625
_CACHED_KEYS = 1 << 15


def digest(*parts: Any) -> str:
    """A short hash of JSON values, the same in every process."""
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).hexdigest()


def derive(*parts: Any) -> int:
    return int(digest(*parts), 16)


def nth(seed: int, number: int) -> int:
    """A much cheaper `derive(seed, number)`. No two of the first 2**32 agree in their low 32 bits."""
    return (seed + number * _GOLDEN) % 2**64


def scramble(seed: int, counters: NDArray[np.integer]) -> NDArray[np.uint64]:
    """A random 64-bit number for each counter (SplitMix64), with no state to carry from one call to the next."""
    bits = counters.astype(np.uint64)
    bits *= np.uint64(_GOLDEN)
    bits += np.uint64(seed)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(seed: int, counters: NDArray[np.integer]) -> NDArray[np.float64]:
    return (scramble(seed, counters) >> np.uint64(11)) * 2.0**-53


def permutation(seed: int, count: int) -> Indices:
    """A random order of `range(count)`. Two counts with one seed order their common numbers alike."""
    # Sorting numbers that carry their index is several times faster than argsort or Fisher-Yates.
    index_mask = np.uint64((1 << count.bit_length()) - 1)
    keys = np.arange(count, dtype=np.uint64)
    for start in range(0, count, _CACHED_KEYS):
        part = keys[start : start + _CACHED_KEYS]
        part |= scramble(seed, part) & ~index_mask
    keys.sort()
    keys &= index_mask
    return keys.view(np.int64)


class Permutation:
    """A random order of `range(count)` that takes bounded memory for any count."""

    def __init__(self, seed: int, count: int) -> None:
        self._seed, self._count = seed, count
        self._table = permutation(seed, count) if count <= _MAX_TABLED else None

    def __getitem__(self, places: Indices) -> Indices:
        if self._table is not None:
            return self._table[places]
        values = self._encipher(places)
        while len(outside := np.flatnonzero(values >= self._count)):
            values[outside] = self._encipher(values[outside])
        return values

    def _encipher(self, values: Indices) -> Indices:
        """A Feistel network over the next power of two."""
        bits = self._count.bit_length()
        low_bits = bits // 2
        for round_number in range(_FEISTEL_ROUNDS):
            low, high = values & ((1 << low_bits) - 1), values >> low_bits
            noise = scramble(derive(self._seed, round_number), low) >> np.uint64(64 - (bits - low_bits))
            values = low << (bits - low_bits) | high ^ noise.view(np.int64)
        return values


def seed_globals(seed: int) -> None:
    """Seed `random`, NumPy and torch's CPU generator."""
    random.seed(seed)
    # NumPy and torch keep 32 bits and share one algorithm, so equal seeds would give them equal streams.
    np.random.seed(seed & 0xFFFFFFFF)
    torch.default_generator.manual_seed((seed + (seed >> 32 | 1)) & 0xFFFFFFFF)


class GlobalState:
    """A snapshot of the three global generators. It is quicker given the one that they were last restored `since`."""

    def __init__(self, since: GlobalState | None = None) -> None:
        self._python = random.getstate()
        self._torch = torch.default_generator.get_state()
        # NumPy takes 45 µs to give its state, and 1 to show that it has not moved. Only a spare normal leaves no trace.
        self._twister = _twister_bytes()
        if since and self._twister and since._twister == self._twister and not since._numpy["has_gauss"]:
            self._numpy: Any = since._numpy
            return
        self._numpy = np.random.get_state(legacy=False)
        if self._twister:  # restored from a list in 3 µs, from an array in 45
            self._numpy["state"]["key"] = self._numpy["state"]["key"].tolist()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch)


def _twister_bytes() -> bytes | None:
    """The words and the position of NumPy's global generator, unless the user has put in one of another kind."""
    generator = np.random.get_bit_generator()
    is_twister = type(generator) is np.random.MT19937
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES) if is_twister else None
