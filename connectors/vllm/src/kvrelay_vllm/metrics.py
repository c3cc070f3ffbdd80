"""Exports the planner's totals to vLLM's log and to its /metrics endpoint."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from .block import Fault

_COUNTERS = {
    "blocks_loaded": ("kv_blocks_loaded", "Blocks loaded from the store, verified and used."),
    "blocks_skipped": (
        "kv_blocks_skipped",
        "Blocks not loaded, because the store was slower than computing.",
    ),
    "blocks_saved": ("kv_blocks_saved", "Blocks written to the store, by each rank."),
    "blocks_dropped": ("kv_blocks_dropped", "Blocks whose save was dropped, by each rank."),
    "tokens_recomputed": ("tokens_recomputed", "Tokens recomputed because of a bad block."),
}
# The help text and the constant labels of each gauge.
_GAUGES: dict[str, tuple[str, dict[str, str]]] = {
    "store_up": ("1 if the store was up at the last step.", {}),
    "store_saves_paused": (
        "1 if saves were paused at the last step, because Redis has no maxmemory and is at its threshold.",
        {"reason": "no_maxmemory"},
    ),
}


class Stats(KVConnectorStats):
    """Totals since the last Stats, and the gauges."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats(self.data | {name: self._merge_value(name, value) for name, value in other.data.items()})

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data

    def _merge_value(self, name: str, value: int) -> int:
        return value if name in _GAUGES else value + self.data.get(name, 0)


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        labels = self._labelnames
        counters = {
            key: self._counter_cls(f"vllm:kvrelay_{name}", help_text, labels)
            for key, (name, help_text) in _COUNTERS.items()
        }
        bad_block_counter = self._counter_cls(
            "vllm:kvrelay_kv_blocks_bad",
            "Blocks that a lookup found and that failed to load.",
            [*labels, "reason"],
        )
        self._gauges = {
            name: self._gauge_cls(
                f"vllm:kvrelay_{name}", help_text, [*labels, *constant_labels], multiprocess_mode="mostrecent"
            )
            for name, (help_text, constant_labels) in _GAUGES.items()
        }
        # Every series starts at 0, since rate() ignores the first sample of a new series.
        self._series = {
            engine_index: {key: counter.labels(*label_values) for key, counter in counters.items()}
            | {str(fault): bad_block_counter.labels(*label_values, fault) for fault in Fault}
            for engine_index, label_values in self.per_engine_labelvalues.items()
        }

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            if name in _GAUGES:
                _, constant_labels = _GAUGES[name]
                label_values = *self.per_engine_labelvalues[engine_idx], *constant_labels.values()
                self._gauges[name].labels(*label_values).set(value)
            else:
                self._series[engine_idx][name].inc(value)
