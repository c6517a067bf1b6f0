"""One variant of a model."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Quantization = Literal["none", "dynamic", "smoothed", "static", "int4", "fp8"]
Precision = Literal["fp32", "bf16", "fp16", "tf32"]
Launch = Literal["plain", "pinned", "graphs", "autotuned"]
Option = Literal[
    "autocast", "channels-last", "folded", "compiled", "two-of-four",
    "unoptimised", "extended", "transformer", "per-tensor", "entropy", "percentile", "tensorrt",
    "parts",
]  # fmt: skip
INT4_BLOCK = 32  # weights that share a scale
# A recipe's repr names stored studies and builds, so it holds these only when they are set.
_OPTIONAL = {
    "launch": "plain", "tempered": False, "options": (), "spared": 0.0, "sparsity": 0.0,
    "inherited": "",
}  # fmt: skip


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
    launch: Launch = "plain"  # on a GPU
    tempered: bool = False  # its scores are scaled to the original's confidence
    options: tuple[Option, ...] = ()  # a runtime's own switches, sorted
    spared: float = 0.0  # the share of the layers, most sensitive first, that stay in fp32
    sparsity: float = 0.0  # the share of the weights, smallest first, that are zeroed
    inherited: str = ""  # an earlier version's legacy, which is its first round and takes no time

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Recipe":
        recipe = cls(**fields)
        fallback = cls.from_json(fields["fallback"]) if recipe.fallback else None
        rounds = tuple(Round(*each) for each in recipe.recovery)
        return replace(recipe, recovery=rounds, fallback=fallback, options=tuple(recipe.options))

    def settings(self) -> dict[str, Any]:
        found = self._fields() | {
            "recovery": tuple(map(tuple, self.recovery)) or None,
            "fallback": self.fallback and self.fallback.arithmetic,
        }
        return {name: value for name, value in found.items() if value is not None}

    def _fields(self) -> dict[str, Any]:
        return dict(each for each in vars(self).items() if each not in _OPTIONAL.items())

    @property
    def weight_precision(self) -> Precision:
        return "fp32" if self.precision == "tf32" else self.precision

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
        return self.with_rule_of(Recipe())

    def uncut(self) -> "Recipe":
        """The whole model, run in the same way."""
        return self.first_stage().with_cuts_of(Recipe())

    def with_cuts_of(self, other: "Recipe") -> "Recipe":
        names = ("pruning", "downsampling", "recovery", "inherited")
        return replace(self, **{name: getattr(other, name) for name in names})

    def with_option(self, option: Option) -> "Recipe":
        return replace(self, options=tuple(sorted({*self.options, option})))

    def with_refinements_of(self, other: "Recipe") -> "Recipe":
        return replace(self, options=other.options, spared=other.spared)

    def with_rule_of(self, other: "Recipe") -> "Recipe":
        rule = {name: getattr(other, name) for name in ("escalation", "fallback", "tempered")}
        return replace(self, **rule)

    @property
    def arithmetic(self) -> str:
        named = {"none": [], "int4": ["int4"], "fp8": ["fp8"]}
        words = named.get(self.quantization, [f"int8-{self.quantization}"])
        if self.quantization == "none" or self.precision != "fp32":
            words.append(self.precision)
        if self.spared:
            words.append(f"spared-{self.spared:.0%}")
        return " ".join([*words, *(["fused"] if self.fusion else []), *self.options])

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{k}={v!r}' for k, v in self._fields().items())})"

    def __str__(self) -> str:
        words = [self.runtime, self.arithmetic]
        if self.downsampling:
            words.append(f"downsampled-{self.downsampling:.0%}")
        if self.pruning:
            words.append(f"pruned-{self.pruning:.0%}")
        if self.sparsity:
            words.append(f"sparse-{self.sparsity:.0%}")
        if self.inherited:
            words.append("inherited")
        if self.recovery_s:
            aware = "-qat" if self.recovery[-1].bits else ""
            words.append(f"recovered-{self.recovery_s}s{aware}")
        if self.fallback:
            second = self.fallback.arithmetic
            words.append(f"cascade-{self.escalation:.0%}")
            words += [] if second == self.arithmetic else [f"(to {second})"]
        if self.tempered:
            words.append("tempered")
        if self.launch != "plain":
            words.append(self.launch)
        if self.batch_size > 1:
            words.append(f"batch-{self.batch_size}")
        words.append(f"threads-{self.threads}")
        if (self.streams or 1) > 1:
            words.append(f"streams-{self.streams}")
        return " ".join(words)
