"""Numba kernels for the bitset of a ``RowSet``, and for the hash set of raw ids.

None of them returns an array, for the reason that ``kernels.cpu.marks`` gives.
"""

import numpy as np

from rowdelta.kernels.cpu.intrinsics import compare_and_swap, popcount, trailing_zeros
from rowdelta.kernels.cpu.jit import kernel
from rowdelta.kernels.geometry import MIX, POSITIVE, PROBES, ROW_MIX

UNROLL = 4
_FILLING = -1  # replaces a slot's tag (its row plus one) while its raw id is being written


@kernel
def add_rows(words: np.ndarray, dirty: np.ndarray, ids: np.ndarray, new: np.ndarray) -> int:
    """Add ``ids``, write those that were not yet members to ``new``, and return their number."""
    count = 0
    for row in ids:
        bit = np.uint64(1) << np.uint64(row & 63)
        if not words[row >> 6] & bit:
            words[row >> 6] |= bit
            dirty[row >> 12] |= np.uint64(1) << np.uint64(row >> 6 & 63)
            new[count] = row
            count += 1
    return count


@kernel
def set_rows(words: np.ndarray, dirty: np.ndarray, ids: np.ndarray) -> None:
    for row in ids:
        words[np.uint64(row >> 6)] |= np.uint64(1) << np.uint64(row & 63)
        dirty[np.uint64(row >> 12)] |= np.uint64(1) << np.uint64(row >> 6 & 63)


@kernel
def clear_rows(words: np.ndarray, dirty: np.ndarray) -> None:
    for group, flags in enumerate(dirty):
        while flags:
            words[np.uint64(group * 64 + trailing_zeros(flags))] = 0
            flags &= flags - np.uint64(1)
        dirty[group] = 0


@kernel
def count_rows(words: np.ndarray, dirty: np.ndarray) -> int:
    count = 0
    for group, flags in enumerate(dirty):
        while flags:
            count += popcount(words[np.uint64(group * 64 + trailing_zeros(flags))])
            flags &= flags - np.uint64(1)
    return count


@kernel
def list_rows(words: np.ndarray, dirty: np.ndarray, out: np.ndarray) -> None:
    """Write the members to ``out`` in ascending order. It needs ``UNROLL`` spare entries.

    Always writing that many ids at a time saves most words a mispredicted branch.
    """
    count = 0
    for group, flags in enumerate(dirty):
        while flags:
            index = group * 64 + trailing_zeros(flags)
            flags &= flags - np.uint64(1)
            word = words[np.uint64(index)]
            end = count + popcount(word)
            while count < end:
                for k in range(UNROLL):
                    out[np.uint64(count + k)] = index * 64 + trailing_zeros(word)
                    word &= word - np.uint64(1)
                count += UNROLL
            count = end


@kernel
def insert_pairs(pairs: np.ndarray, raw_ids: np.ndarray, rows: np.ndarray) -> int:
    """Insert pairs, and return how many found no slot. Other processes may insert meanwhile."""
    slots, dropped = len(pairs) - 1, 0
    for i in range(len(rows)):
        raw, tag = raw_ids[i], rows[i] + 1
        if tag <= 0:
            continue
        mixed = np.int64((np.uint64(raw) + np.uint64(tag * ROW_MIX)) * np.uint64(np.int64(MIX)))
        home = ((mixed ^ (mixed >> 32)) & POSITIVE) % slots
        for probe in range(PROBES):
            slot = (home + probe * probe) % slots
            if pairs[slot, 1] == 0 and compare_and_swap(pairs, 2 * slot + 1, 0, _FILLING):
                pairs[slot, 0] = raw
                compare_and_swap(pairs, 2 * slot + 1, _FILLING, tag)
                break
            if pairs[slot, 1] == tag and pairs[slot, 0] == raw:
                break
        else:
            dropped += 1
    return dropped
