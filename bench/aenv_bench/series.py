"""Timing one measure again and again, and finding in the node's log where the time went."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from aenv_bench.results import Row, Samples
from aenv_client import Operation

T = TypeVar("T")


@dataclass
class Lap:
    milliseconds: float = 0
    operations: list[str] = field(default_factory=list)

    def trace(self, operation: Operation[T]) -> Operation[T]:
        """Count its stages towards this lap."""
        self.operations.append(operation.id)
        return operation


class Series:
    def __init__(self) -> None:
        self.laps: list[Lap] = []

    @contextmanager
    def lap(self) -> Iterator[Lap]:
        lap, started = Lap(), time.perf_counter()
        yield lap
        lap.milliseconds = 1000 * (time.perf_counter() - started)
        self.laps.append(lap)

    @property
    def samples(self) -> Samples:
        return Samples(values=[lap.milliseconds for lap in self.laps])


class NodeLog:
    """It logs an operation just after it answers, so read it after a pause."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def row(self, name: str, ours: Series, baseline: Series | Samples | None, **terms: Any) -> Row:
        laps = self._stages_of(ours)
        medians = {
            stage: statistics.median(lap[stage] for lap in laps)
            for stage in dict.fromkeys(stage for lap in laps for stage in lap)
        }
        stages = {stage: median for stage, median in medians.items() if median}
        baseline = baseline.samples if isinstance(baseline, Series) else baseline
        return Row(name=name, ours=ours.samples, baseline=baseline, stages=stages, **terms)

    def stage(self, ours: Series, stage: str) -> Samples:
        return Samples(values=[lap[stage] for lap in self._stages_of(ours)])

    def _stages_of(self, series: Series) -> list[Counter[str]]:
        outcomes, laps = {}, []
        for line in self._file.read_bytes().splitlines():
            with suppress(ValueError):  # it is still being written
                if "seconds" in (entry := json.loads(line)):
                    outcomes[entry["operation"]] = entry
        for lap in series.laps:
            laps.append(stages := Counter[str]())
            for entry in filter(None, map(outcomes.get, lap.operations)):
                seconds = {"queue": entry.get("queued", 0)}
                seconds |= entry.get("stages") or {entry["task"]: entry["seconds"]}
                stages.update({stage: 1000 * value for stage, value in seconds.items()})
        return laps
