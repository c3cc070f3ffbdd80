"""Messages between the scheduler and the workers. vLLM pickles them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .block import Fault

# A save retains pages, so blocks that are unwritten after this timeout are dropped.
SAVE_TIMEOUT_SECONDS = 5.0


class Block(NamedTuple):
    block_hash: bytes
    page: int  # vLLM's block id
    layer_set_index: int = 0  # a layer set is the layers of one KV cache group that have the same page shape


class Step(NamedTuple):
    token_count: int  # tokens that the model computes in this step
    planned_at: float  # time.monotonic() in the scheduler


@dataclass
class Plan:
    """The transfers of one step. Every rank gets the same plan."""

    step: Step
    loads: dict[str, list[Block]] = field(default_factory=dict)  # by request id
    saves: dict[int, list[Block]] = field(
        default_factory=dict
    )  # by save id; computed by the end of this step


class LoadResult(NamedTuple):
    request_id: str
    faults: dict[int, Fault]  # by block index within the load
    elapsed_seconds: float


class SaveResult(NamedTuple):
    save_id: int
    written_count: int
    dropped_count: int


@dataclass
class Report:
    """The steps and transfers completed since the last report. Each rank reports each transfer once."""

    steps: list[Step] = field(default_factory=list)
    loads: list[LoadResult] = field(default_factory=list)
    saves: list[SaveResult] = field(default_factory=list)
    saves_paused: bool = False  # on any rank

    def __bool__(self) -> bool:
        return bool(self.steps or self.loads or self.saves)

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.steps + other.steps,
            self.loads + other.loads,
            self.saves + other.saves,
            self.saves_paused or other.saves_paused,
        )
