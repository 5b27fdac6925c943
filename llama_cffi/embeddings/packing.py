"""Bin packing of tokenized texts into batches."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized

# Flash attention skips a square tile of the mask if all of its entries are masked.
_TILE_SIZE = 64


def pack_batches[T: Sized](
    texts: Iterable[T], max_tokens: int, max_texts: int
) -> Iterator[list[T]]:
    """Yield batches, greedily adding the longest text that fits the tile, or else the batch.

    A text of more than `max_tokens` tokens gets a batch of its own.
    """
    texts_by_length: defaultdict[int, list[T]] = defaultdict(list)
    for text in texts:
        texts_by_length[len(text)].append(text)
    lengths = sorted(texts_by_length)
    while lengths:
        batch: list[T] = []
        token_count, index = 0, len(lengths) - 1
        while index >= 0 and len(batch) < max_texts:
            length = lengths[index]
            batch.append(texts_by_length[length].pop())
            if not texts_by_length[length]:
                del lengths[index]
            token_count += length
            batch_capacity = max_tokens - token_count
            tile_capacity = min(batch_capacity, _TILE_SIZE - token_count % _TILE_SIZE)
            end = bisect_right(lengths, tile_capacity) or bisect_right(lengths, batch_capacity)
            index = end - 1
        yield batch
