"""Where the original's time goes, and what follows from that."""

from dataclasses import asdict, dataclass
from typing import Any

from autotune.phrases import figure

TRACE_FILE = "trace.json"
LOADING, MODEL = "data loading", "the model's layers"
PREPROCESSING, POSTPROCESSING = "preprocessing", "post-processing"
IN_FORWARD = "post-processing inside forward"
NOTABLE_SHARE, NOTABLE_GAIN, MANY_SYNCHRONISATIONS = 0.05, 1.5, 5
_ADVICE = {
    LOADING: "No variant changes it: give the loader more workers, or decode ahead of time.",
    PREPROCESSING: "Every variant runs it as it is: speed it up first.",
    POSTPROCESSING: "Every variant runs it as it is: replace its loops with array operations.",
    IN_FORWARD: "That is the code after the last layer: replace its loops with tensor operations.",
}


@dataclass(frozen=True)
class Cost:
    """In one request."""

    name: str
    calls: float
    ms: float
    allocated_mb: float


@dataclass(frozen=True)
class Profile:
    stages_ms: dict[str, float]  # of one row, timed without the profiler
    operators: list[Cost]
    modules: list[Cost]
    copies: list[Cost]
    synchronisations: list[Cost]
    cold_start_ms: float | None  # from a fresh process to its first answer
    rows_per_s: dict[int, float]  # by batch size

    @property
    def bottleneck(self) -> str:
        return max(self.stages_ms, key=self.stages_ms.__getitem__)

    @property
    def warm_ms(self) -> float:
        """Of one call of `predict`."""
        return sum(self.stages_ms.values()) - self.stages_ms[LOADING]

    @property
    def most_speedup(self) -> float:
        """From loading to the answer, if the layers took no time."""
        total_ms = sum(self.stages_ms.values())
        return total_ms / max(total_ms - self.stages_ms[MODEL], 1e-6 * total_ms)

    def sentences(self) -> list[str]:
        slowest, total_ms = self.bottleneck, sum(self.stages_ms.values())
        found = [
            f"The bottleneck is {slowest}: {figure(self.stages_ms[slowest])} of {figure(total_ms)} ms a row."
        ]
        if slowest != MODEL:
            found.append(_ADVICE[slowest])
        elif self.operators:
            found.append(f"The costliest operator is {self.operators[0].name}.")
        if (reads := sum(each.calls for each in self.synchronisations)) >= MANY_SYNCHRONISATIONS:
            found.append(
                f"A request reads tensors from Python {reads:,.0f} times; on a GPU each waits."
            )
        best = max(self.rows_per_s, key=self.rows_per_s.__getitem__)
        if (gain := self.rows_per_s[best] / self.rows_per_s[1]) > NOTABLE_GAIN:
            found.append(f"Batches of {best} give {gain:.1f}x the rows a second of single rows.")
        if self.most_speedup > 1 / NOTABLE_SHARE:
            return [
                *found,
                "Nearly all of the time is the model's, so its speed-up counts in full.",
            ]
        return [*found, f"A faster model can make a row at most {self.most_speedup:.2f}x as fast."]

    def as_json(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in ("bottleneck", "warm_ms", "most_speedup")}
        return asdict(self) | derived | {"sentences": self.sentences()}
