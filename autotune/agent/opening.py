"""The likely winners, from where the original's time goes and what the hardware is good at."""

from collections.abc import Iterator
from dataclasses import dataclass

from autotune.agent.allowed import Allowed, Wish
from autotune.agent.proposal import Proposal
from autotune.config import Objective
from autotune.host.hardware import Hardware
from autotune.measure.profile import MODEL, Profile
from autotune.recipe import Recipe
from autotune.workload.bundle import Facts

_EXACT = Wish(runtime="onnxruntime")
_OPENVINO_INT8 = Wish(runtime="openvino", quantization="static")
_STATIC = Wish(runtime="onnxruntime", quantization="static")
_DYNAMIC = Wish(runtime="onnxruntime", quantization="dynamic")
_SMOOTHED = Wish(runtime="onnxruntime", quantization="smoothed")
_BF16 = Wish(runtime="openvino", precision="bf16")
_FP8 = Wish(runtime="inductor", quantization="fp8", precision="bf16", launch="graphs")
_FOR_MEMORY = [_DYNAMIC, Wish(runtime="onnxruntime", quantization="int4"), _EXACT]
_FOR_GPU = [
    Wish(runtime="torch", precision="fp16", launch="graphs"),
    Wish(runtime="torch", launch="graphs"),
    Wish(runtime="torch", precision="fp16", launch="pinned"),  # if it cannot be captured
    Wish(runtime="inductor", precision="fp16", launch="graphs"),
    Wish(runtime="onnxruntime", precision="fp16"),
]
_OPENVINO_DYNAMIC = Wish(runtime="openvino", quantization="dynamic")
EXACT_PLACE = 2  # at the latest, so that even a short search has something that passes

_PRODUCTS, _CONVOLUTIONS = ("mm", "linear", "matmul"), ("conv",)
# Rules of thumb: what a graph runtime gains on everything, and what a call costs in it.
GRAPH_GAIN, CALL_MS = 2.0, {"onnxruntime": 0.02, "openvino": 0.08}
MS_A_THREAD = 0.25  # of the original's call; a thread with less work waits longer than it works


@dataclass(frozen=True)
class Opening:
    allowed: Allowed
    objective: Objective
    profile: Profile | None

    def likely(self) -> Iterator[Proposal]:
        if self._hardware.gpu:
            # Only large products are bound by arithmetic, which fp8 halves.
            in_bulk = self.objective == "throughput" and self._facts.mostly_linear
            return self._proposals([*_FOR_GPU, *[_FP8] * in_bulk], "a usual winner on this GPU")
        if self.objective == "memory" and self._facts.mostly_linear:
            return self._proposals(_FOR_MEMORY, "a usual winner for memory")
        return self._by_expected_time()

    def outsiders(self) -> Iterator[Proposal]:
        int8 = [_OPENVINO_DYNAMIC] if self._hardware.has_int8 or self.objective == "memory" else []
        return self._proposals([Wish(runtime="openvino"), *int8, _FP8], "an occasional winner")

    def _by_expected_time(self) -> Iterator[Proposal]:
        products, convolutions = self._shares()
        int8 = [_DYNAMIC, _SMOOTHED] if products > convolutions else [_STATIC]
        # Without int8 instructions, OpenVINO's int8 products take as long as its fp32 ones.
        openvino = [_OPENVINO_INT8] if self._hardware.has_int8 or products <= convolutions else []
        wishes = sorted([*openvino, *int8, _BF16], key=self._expected_ms)
        slower = sum(self._expected_ms(each) < self._expected_ms(_EXACT) for each in wishes)
        wishes.insert(min(slower, EXACT_PLACE), _EXACT)
        for wish in wishes:
            reason = (
                f"expected at {self._call_ms() / self._expected_ms(wish):.1f}x, as matrix products "
                f"take {products:.0%} of the time and convolutions {convolutions:.0%}"
            )
            yield from self._proposals([wish], reason)

    def _proposals(self, wishes: list[Wish], reason: str) -> Iterator[Proposal]:
        most = None if self._hardware.gpu else max(1, int(self._call_ms() / MS_A_THREAD))
        for wish in wishes:
            if isinstance(recipe := self.allowed.recipe(wish, most, nearest=True), Recipe):
                yield Proposal(recipe, reason)

    def _expected_ms(self, wish: Wish) -> float:
        hardware, (products, convolutions) = self._hardware, self._shares()
        if wish.quantization == "none":
            gain = 1.0 if wish.precision == "fp32" else 5.0 if hardware.amx else 1.8
        else:
            gain = 6.0 if hardware.amx else 3.0 if hardware.has_int8 else 1.5
        sped_up = products + (0 if wish in (_DYNAMIC, _SMOOTHED) else convolutions)
        # Scales that are found at run time cost a pass over each layer's input.
        gain *= 0.9 if wish in (_DYNAMIC, _SMOOTHED) else 1
        left = 1 - sped_up + sped_up / gain
        return CALL_MS[wish.runtime] + self._call_ms() * left / GRAPH_GAIN

    def _call_ms(self) -> float:
        rows = self.allowed.original.batch_size
        if self.profile and rows == 1:
            return self.profile.stages_ms[MODEL]
        return 1000 * self._facts.row_s * (self.allowed.request_rows or rows)

    def _shares(self) -> tuple[float, float]:
        """Of the time, in matrix products and in convolutions. Without a profile, of the weights."""
        operators = self.profile.operators if self.profile else []
        total_ms = sum(each.ms for each in operators)
        products_ms, convolutions_ms = (
            sum(each.ms for each in operators if any(word in each.name for word in words))
            for words in (_PRODUCTS, _CONVOLUTIONS)
        )
        if not products_ms + convolutions_ms:
            return self._facts.linear_share, 1 - self._facts.linear_share
        return products_ms / total_ms, convolutions_ms / total_ms

    @property
    def _hardware(self) -> Hardware:
        return self.allowed.hardware

    @property
    def _facts(self) -> Facts:
        return self.allowed.facts
