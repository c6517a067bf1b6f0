"""The likely reason that a variant came out slower than a plainer one."""

from dataclasses import replace

from autotune.agent.evidence import Evidence
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.trial import Result
from autotune.workload.bundle import Facts

SLOWER = 1.15  # less is within the noise of a trial's timing


def why_slower(result: Result, evidence: Evidence, facts: Facts, hardware: Hardware) -> str | None:
    if result.measurement is None or result.failure:
        return None
    recipe, ms = result.recipe, result.measurement.steady_ms

    def beaten_by(other: Recipe, threads: range) -> bool:
        return any(
            each.threads in threads and ms > SLOWER * found.steady_ms
            for each, found in evidence.timings(other).items()
        )

    no_more = range(1, recipe.threads + 1)
    if beaten_by(recipe, no_more[:-1]):
        return "thread overhead: fewer threads are faster, as the layers are too small to share"
    if recipe.is_cut and not recipe.fallback and beaten_by(recipe.uncut(), no_more):
        return "the cut saves less than its odd shapes and extra steps cost"
    original = evidence.original_recipe
    in_fp32 = replace(recipe, quantization="none", precision="fp32", spared=0.0)
    if recipe != in_fp32 and (beaten_by(in_fp32, no_more) or beaten_by(original, no_more)):
        return _why_narrow_numbers_lose(recipe, facts, hardware)
    if beaten_by(original, no_more) and recipe.batch_size == original.batch_size:
        return f"a missing kernel: {recipe.runtime} has nothing better here than eager PyTorch"
    return None


def _why_narrow_numbers_lose(recipe: Recipe, facts: Facts, hardware: Hardware) -> str:
    if recipe.quantization == "none" and not hardware.computes_in(recipe.precision):
        return f"a missing kernel: this hardware has no {recipe.precision} instructions"
    if recipe.quantization == "int4":
        return "conversions between precisions: int4 weights are unpacked in every call"
    if recipe.quantization != "none" and not hardware.gpu and not hardware.has_int8:
        return "a missing kernel: this CPU has no int8 dot product"
    if recipe.quantization in ("dynamic", "smoothed") and not facts.mostly_linear:
        return "a missing kernel: dynamic int8 leaves the convolutions in fp32"
    return "conversions between precisions cost more than the narrower arithmetic saves"
