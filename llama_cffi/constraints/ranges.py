"""Sets of code points or token ids, as half-open intervals."""

from collections.abc import Iterable

END_OF_UNICODE = 0x110000

type Ranges = tuple[tuple[int, int], ...]


def complement_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return the sorted ranges of the code points that are not in `ranges`."""
    gaps, gap_start = [], 0
    for start, end in [*sorted(ranges), (END_OF_UNICODE, END_OF_UNICODE)]:
        if gap_start < start:
            gaps.append((gap_start, start))
        gap_start = max(gap_start, end)
    return tuple(gaps)
