"""One variant of a model."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Quantization = Literal["none", "dynamic", "static"]
Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class Recipe:
    """The defaults are the original: eager PyTorch in fp32."""

    runtime: str = "torch"
    quantization: Quantization = "none"
    pruning: float = 0.0
    precision: Precision = "fp32"
    fusion: bool | None = False  # None where the runtime leaves no choice
    batch_size: int = 1
    threads: int = 1
    streams: int | None = None  # batches in flight at once; None where the runtime has one

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def depends_on_batch(self) -> bool:
        """Dynamic int8 takes its scales from the whole batch."""
        return self.quantization == "dynamic"

    def numerics(self) -> "Recipe":
        """This recipe without the settings that change only its speed."""
        batch_size = self.batch_size if self.depends_on_batch else 1
        return replace(self, batch_size=batch_size, threads=1, streams=None)

    def __str__(self) -> str:
        words = [self.runtime]
        if self.quantization != "none":
            words.append(f"int8-{self.quantization}")
        if self.quantization == "none" or self.precision != "fp32":
            words.append(self.precision)
        if self.fusion:
            words.append("fused")
        if self.pruning:
            words.append(f"pruned-{self.pruning:.0%}")
        if self.batch_size > 1:
            words.append(f"batch-{self.batch_size}")
        words.append(f"threads-{self.threads}")
        if (self.streams or 1) > 1:
            words.append(f"streams-{self.streams}")
        return " ".join(words)
