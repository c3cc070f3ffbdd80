"""Detects a store that is up but loads blocks more slowly than the engine computes them."""

import math

_MIN_SLOW_LOAD_SECONDS = 0.1  # a shorter load never counts as slow, regardless of its rate
_SKIP_SECONDS = 10.0  # loads are skipped for this long, and then enabled again


class SlowStoreDetector:
    def __init__(self) -> None:
        self._min_compute_seconds_per_token = math.inf
        self._first_slow_load_end: float | None = None  # reset by a fast load
        self._skip_until = -math.inf

    def record_compute(self, token_count: int, elapsed_seconds: float) -> None:
        self._min_compute_seconds_per_token = min(
            self._min_compute_seconds_per_token, elapsed_seconds / token_count
        )

    def record_load(self, token_count: int, elapsed_seconds: float, now: float) -> None:
        """Disables loads only if a slow load starts after _first_slow_load_end.

        One latency spike delays all concurrent loads, so overlapping slow loads count once.
        """
        if elapsed_seconds <= token_count * self._min_compute_seconds_per_token:
            self._first_slow_load_end = None
        elif elapsed_seconds >= _MIN_SLOW_LOAD_SECONDS:
            if self._first_slow_load_end is None:
                self._first_slow_load_end = now
            elif now - elapsed_seconds >= self._first_slow_load_end:
                self._skip_until = now + _SKIP_SECONDS

    def should_load(self, now: float) -> bool:
        return now >= self._skip_until
