import random

from kvrelay_vllm.keys import BlockHashChain, MultimodalItem
from kvrelay_vllm.layer_set import LayerSet, find_longest_prefix

# Full attention, a sliding window of 7 tokens, and chunks of 12 tokens.
LAYER_SETS = [
    LayerSet(0, 4, [], lambda token_count: 0),
    LayerSet(1, 2, [], lambda token_count: max(token_count - 6, 0)),
    LayerSet(2, 2, [], lambda token_count: token_count // 12 * 12),
]


def test_longest_prefix_equals_that_of_an_exhaustive_search():
    generator, prefix_lengths = random.Random(0), set()
    for _ in range(1000):
        available_indices = [{index for index in range(20) if generator.random() < 0.9} for _ in LAYER_SETS]
        positions = range(generator.choice([0, 4, 16]), 41, 4)
        expected = max(
            token_count
            for token_count in positions
            if all(
                position // layer_set.block_size in indices
                for layer_set, indices in zip(LAYER_SETS, available_indices, strict=True)
                for position in range(
                    max(positions.start, layer_set.count_skipped_tokens(token_count)), token_count
                )
            )
        )
        assert find_longest_prefix(LAYER_SETS, available_indices, positions) == expected
        prefix_lengths.add(expected)
    assert prefix_lengths == set(range(0, 41, 4))


def test_prefix_without_blocks_is_not_loaded():
    assert find_longest_prefix(LAYER_SETS[2:], [range(20)], range(0, 15, 2)) == 14
    assert find_longest_prefix(LAYER_SETS[2:], [range(20)], range(0, 13, 2)) == 0


def test_lookahead_covers_an_image_that_starts_after_the_block():
    def get_hashes(identifier, lookahead_count):
        chain = BlockHashChain(4, "", "", [MultimodalItem(4, 2, identifier)], lookahead_count)
        return chain.get_block_hashes([9] * 6, 0, 1)

    assert get_hashes("first", 0) == get_hashes("second", 0)
    assert get_hashes("first", 1) != get_hashes("second", 1)
