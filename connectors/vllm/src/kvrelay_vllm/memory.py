"""The memory policy for a Redis with no maxmemory. kvstore/redis/memory.go implements the same policy."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

# The fraction of host memory that a Redis with no maxmemory may use. The remainder is for fragmentation,
# snapshot forks and other processes, such as vLLM.
HOST_FRACTION = 0.25
_RESUME_RATIO = 0.9


class ServerMemory(NamedTuple):
    address: str
    used_bytes: int
    max_bytes: int  # 0 for no limit
    host_bytes: int  # physical memory, regardless of container limits; 0 if not reported
    replica_count: int


class MemoryState(Enum):
    LIMITED = auto()  # every master has a maxmemory
    UNLIMITED = auto()  # a master has no maxmemory and is below its threshold
    PAUSED = auto()  # a master has no maxmemory and has reached its threshold
    UNKNOWN = auto()  # INFO is denied, or omits total_system_memory


class MemoryUsage(NamedTuple):
    """Describes the master with no maxmemory that is closest to its threshold."""

    state: MemoryState
    address: str = ""
    used_bytes: int = 0
    threshold_bytes: int = 0

    def get_headroom(self) -> float:
        """Returns how many bytes may be saved before the next check."""
        if self.state is MemoryState.UNLIMITED:
            return self.threshold_bytes - self.used_bytes
        return 0 if self.state is MemoryState.PAUSED else math.inf


def assess_memory(masters: Sequence[ServerMemory], was_paused: bool) -> MemoryUsage:
    """Divides HOST_FRACTION among all nodes with no maxmemory, since INFO does not identify their hosts."""
    unlimited_masters = [master for master in masters if not master.max_bytes]
    measurable_masters = [master for master in unlimited_masters if master.host_bytes]
    if not measurable_masters:
        return MemoryUsage(MemoryState.UNKNOWN if unlimited_masters else MemoryState.LIMITED)
    node_count = sum(1 + master.replica_count for master in unlimited_masters)
    fullest_master = max(measurable_masters, key=lambda master: master.used_bytes / master.host_bytes)
    threshold_bytes = int(fullest_master.host_bytes * HOST_FRACTION) // node_count
    is_paused = fullest_master.used_bytes >= threshold_bytes * (_RESUME_RATIO if was_paused else 1)
    state = MemoryState.PAUSED if is_paused else MemoryState.UNLIMITED
    return MemoryUsage(state, fullest_master.address, fullest_master.used_bytes, threshold_bytes)
