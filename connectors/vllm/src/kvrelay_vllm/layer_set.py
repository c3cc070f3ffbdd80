"""The unit that has its own keys: the layers of one KV cache group that have the same page shape."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from .shard import Shard


class LayerSet(NamedTuple):
    group_index: int  # in vLLM's kv_cache_groups
    block_size: int
    shards: Sequence[Shard]  # by tensor-parallel rank
    # Takes a prefix length, and returns how many of its first tokens the next token does not attend to.
    count_skipped_tokens: Callable[[int], int]

    def get_load_indices(self, local_token_count: int, token_count: int) -> range:
        """Returns the blocks that extend a prefix of local_token_count tokens to token_count tokens."""
        start_position = max(local_token_count, self.count_skipped_tokens(token_count))
        return range(start_position // self.block_size, -(-token_count // self.block_size))


def limit_prefix_length(layer_sets: Sequence[LayerSet], token_count: int) -> int:
    """Returns an upper bound on the loaded prefix of a sequence of token_count tokens.

    vLLM allocates pages for the window after the prefix, but computes the sequence's last token even if it
    is loaded, and that token's window can start in an earlier block.
    """
    has_same_window = all(
        layer_set.get_load_indices(0, token_count - 1).start
        == layer_set.get_load_indices(0, token_count).start
        for layer_set in layer_sets
    )
    return token_count if has_same_window else token_count - 1


def find_longest_prefix(
    layer_sets: Sequence[LayerSet], available_indices: Sequence[Container[int]], positions: range
) -> int:
    """Returns the largest of positions to which the available blocks extend a prefix of positions.start.

    available_indices has one entry for each layer set. positions are multiples of every block size.
    """
    token_count = positions[-1]
    while token_count > positions.start:
        first_missing_position = token_count
        for layer_set, indices in zip(layer_sets, available_indices, strict=True):
            for index in layer_set.get_load_indices(positions.start, token_count):
                if index not in indices:
                    first_missing_position = min(first_missing_position, index * layer_set.block_size)
                    break
        if first_missing_position == token_count:
            break
        # A shorter prefix's window starts no later, so each prefix that includes the missing block needs it.
        token_count = first_missing_position - first_missing_position % positions.step
    # With chunked attention in every layer, a prefix that ends a chunk has no blocks, and a load needs one.
    has_blocks = any(layer_set.get_load_indices(positions.start, token_count) for layer_set in layer_sets)
    return token_count if has_blocks else positions.start
