"""One variant of a model."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

Quantization = Literal["none", "dynamic", "smoothed", "static", "int4"]
Precision = Literal["fp32", "bf16", "fp16"]
INT4_BLOCK = 32  # weights that share a scale


class Round(NamedTuple):
    """Of recovery."""

    pruning: float  # the ratio cut to before it
    seconds: int
    bits: int | None = None  # to which it rounds, if it is quantization-aware


@dataclass(frozen=True)
class Recipe:
    """The defaults are the original: eager PyTorch in fp32."""

    runtime: str = "torch"
    quantization: Quantization = "none"
    pruning: float = 0.0  # the share of the prunable layers' time, or for memory of their weights
    precision: Precision = "fp32"
    fusion: bool | None = False  # None where the runtime leaves no choice
    batch_size: int = 1
    threads: int = 1
    streams: int | None = None  # batches in flight at once; None where the runtime has one
    downsampling: float = 0.0  # the share of an image's pixels or patches that is cut
    recovery: tuple[Round, ...] = ()
    escalation: float = 0.0  # the share of the search rows that a cascade passes on
    fallback: "Recipe | None" = None  # to which it passes them; of the same runtime

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Recipe":
        recipe = cls(**fields)
        fallback = cls.from_json(fields["fallback"]) if recipe.fallback else None
        rounds = tuple(Round(*each) for each in recipe.recovery)
        return replace(recipe, recovery=rounds, fallback=fallback)

    def settings(self) -> dict[str, Any]:
        found = asdict(self) | {
            "recovery": tuple(map(tuple, self.recovery)) or None,
            "fallback": self.fallback and self.fallback.arithmetic,
        }
        return {name: value for name, value in found.items() if value is not None}

    @property
    def depends_on_batch(self) -> bool:
        """Dynamic int8 takes its scales from the whole batch."""
        stages = filter(None, (self, self.fallback))
        return any(each.quantization in ("dynamic", "smoothed") for each in stages)

    @property
    def is_cut(self) -> bool:
        return bool(self.pruning or self.downsampling or self.recovery)

    @property
    def recovery_s(self) -> int:
        return sum(each.seconds for each in self.recovery)

    def numerics(self) -> "Recipe":
        """This recipe without the settings that change only its speed."""
        batch_size = self.batch_size if self.depends_on_batch else 1
        return replace(self, batch_size=batch_size, threads=1, streams=None)

    def first_stage(self) -> "Recipe":
        return replace(self, escalation=0.0, fallback=None)

    def uncut(self) -> "Recipe":
        """The whole model, run in the same way."""
        return replace(self.first_stage(), pruning=0.0, downsampling=0.0, recovery=())

    def with_cuts_of(self, other: "Recipe") -> "Recipe":
        cuts = {name: getattr(other, name) for name in ("pruning", "downsampling", "recovery")}
        return replace(self, **cuts)

    @property
    def arithmetic(self) -> str:
        words = {"none": [], "int4": ["int4"]}.get(self.quantization, [f"int8-{self.quantization}"])
        if self.quantization == "none" or self.precision != "fp32":
            words.append(self.precision)
        return " ".join([*words, *(["fused"] if self.fusion else [])])

    def __str__(self) -> str:
        words = [self.runtime, self.arithmetic]
        if self.downsampling:
            words.append(f"downsampled-{self.downsampling:.0%}")
        if self.pruning:
            words.append(f"pruned-{self.pruning:.0%}")
        if self.recovery:
            aware = "-qat" if self.recovery[-1].bits else ""
            words.append(f"recovered-{self.recovery_s}s{aware}")
        if self.fallback:
            second = self.fallback.arithmetic
            words.append(f"cascade-{self.escalation:.0%}")
            words += [] if second == self.arithmetic else [f"(to {second})"]
        if self.batch_size > 1:
            words.append(f"batch-{self.batch_size}")
        words.append(f"threads-{self.threads}")
        if (self.streams or 1) > 1:
            words.append(f"streams-{self.streams}")
        return " ".join(words)
