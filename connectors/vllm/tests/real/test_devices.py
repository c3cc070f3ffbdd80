"""TransferWorker and TensorPages on a real Redis, with CPU and CUDA tensors. These tests need no vLLM."""

from itertools import permutations

import pytest
import torch
from corruption import flip_bit
from servers import wait_until

from kvrelay_vllm.block import HEADER_SIZE, Fault, Shape
from kvrelay_vllm.keys import compute_digest
from kvrelay_vllm.messages import Block, Plan, Step
from kvrelay_vllm.pages import TensorPages
from kvrelay_vllm.shard import Shard
from kvrelay_vllm.transfer_worker import TransferWorker

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SOURCE_PAGES, DESTINATION_PAGES = [9, 0, 4, 5, 11, 2, 7], [1, 10, 3, 8, 0, 6, 11]
PAGE_COUNT = 12
BLOCK_HASHES = [compute_digest(str(index)) for index in range(len(SOURCE_PAGES))]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


class Cache:
    """A KV cache of random bits, including NaNs, and its TransferWorker."""

    def __init__(
        self, store, device, dimensions, dtype=torch.bfloat16, order=(0, 1, 2, 3), is_stacked=True, split=1
    ):
        """dimensions are (layers, heads, tokens, content), and a page consists of split kernel blocks.

        order is the memory order of the axes (layer, kernel block, head, token).
        """
        layer_count, head_count, block_size, content_size = dimensions
        sizes = layer_count, PAGE_COUNT * split, head_count, block_size // split
        with torch.inference_mode():
            memory_sizes = *(sizes[axis] for axis in order), content_size * dtype.itemsize
            memory = torch.randint(256, memory_sizes, dtype=torch.uint8, device=device)
            layers = memory.view(dtype).permute(*map(order.index, range(4)), 4)
            self.layers = [layer if is_stacked else layer.clone() for layer in layers]
        pages = TensorPages(self.layers, block_size)
        self.shard = Shard(bytes(16), Shape("bfloat16", *dimensions, pages.payload_size, b"test"))
        self.worker = TransferWorker(store, (pages, self.shard))

    def get_bytes(self):
        """Returns a copy, as [page, layer, byte]."""
        layers = [layer.contiguous().view(torch.uint8).view(PAGE_COUNT, -1) for layer in self.layers]
        return torch.stack(layers, 1).cpu()

    def start_save(self):
        self.worker.start_saves(Plan(Step(0, 0), saves={0: list(map(Block, BLOCK_HASHES, SOURCE_PAGES))}))

    def start_load(self):
        self.worker.start_loads(
            Plan(Step(0, 0), loads={"": list(map(Block, BLOCK_HASHES, DESTINATION_PAGES))})
        )

    def wait_for_report(self):
        return wait_until(lambda: self.worker.poll().report)


@pytest.fixture
def create_cache(server, open_store, cleanup):
    store = open_store(server.url)

    def create(*arguments, **options):
        cache = Cache(store, *arguments, **options)
        cleanup.callback(cache.worker.close)
        return cache

    return create


def assert_pages_are_transferred(source, destination):
    expected = destination.get_bytes()
    expected[DESTINATION_PAGES] = source.get_bytes()[SOURCE_PAGES]
    source.start_save()
    assert source.wait_for_report().saves == [(0, len(SOURCE_PAGES), 0)]
    destination.start_load()
    assert destination.wait_for_report().loads[0].faults == {}
    assert torch.equal(destination.get_bytes(), expected)


@pytest.mark.parametrize(
    ("dtype", "content_size"), [(torch.bfloat16, 16), (torch.float16, 3), (torch.float32, 5)]
)
def test_bits_are_preserved_in_every_memory_order(create_cache, device, dtype, content_size, monkeypatch):
    monkeypatch.setattr("kvrelay_vllm.transfer_worker._BATCH_BYTES", 4096)
    dimensions = 3, 2, 8, content_size
    for order in permutations(range(4)):
        assert_pages_are_transferred(
            create_cache(device, dimensions, dtype, order), create_cache("cpu", dimensions, dtype)
        )
        assert_pages_are_transferred(
            create_cache("cpu", dimensions, dtype), create_cache(device, dimensions, dtype, order)
        )


@pytest.mark.parametrize("options", [{"is_stacked": False}, {"split": 4}])
def test_separate_layers_and_kernel_blocks_are_transferred(create_cache, device, options):
    assert_pages_are_transferred(*(create_cache(device, (3, 2, 16, 8), **options) for _ in range(2)))


def test_large_block_is_stored_in_parts_of_2_mib(create_cache, server, device):
    source, destination = (create_cache(device, (32, 8, 64, 256), order=(0, 1, 3, 2)) for _ in range(2))
    assert_pages_are_transferred(source, destination)
    key_names = [str(key) for key in source.shard.get_keys(BLOCK_HASHES[4])]
    values = server.client.mget(key_names)
    assert list(map(len, values)) == [HEADER_SIZE + (2 << 20)] * 4
    assert (
        b"".join(value[HEADER_SIZE:] for value in values)
        == source.get_bytes()[SOURCE_PAGES[4]].numpy().tobytes()
    )

    flip_bit(1 << 20)(server.client, key_names[3])
    with torch.inference_mode():
        for layer in destination.layers:
            layer.zero_()
    destination.start_load()
    assert destination.wait_for_report().loads[0].faults == {4: Fault.CHECKSUM}
    assert not destination.get_bytes()[DESTINATION_PAGES[4]].any()


@needs_cuda
def test_transfers_are_ordered_after_the_queued_model_kernels(create_cache):
    source, destination = (create_cache("cuda", (3, 2, 8, 16)) for _ in range(2))
    assert_pages_are_transferred(source, destination)  # loads the kernels, which can synchronize the device

    def queue_slow_fill(cache, value):
        with torch.inference_mode():
            cache.layers[0].view(torch.uint8).fill_(0)
            torch.cuda._sleep(1 << 29)  # clock cycles
            for layer in cache.layers:
                layer.view(torch.uint8).fill_(value)

    queue_slow_fill(source, 1)
    source.start_save()
    assert not torch.cuda.current_stream().query()  # start_save has not waited
    source.wait_for_report()
    queue_slow_fill(destination, 2)
    destination.start_load()
    destination.wait_for_report()
    assert destination.get_bytes()[DESTINATION_PAGES].unique().tolist() == [1]
