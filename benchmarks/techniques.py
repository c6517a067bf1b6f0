"""Tries every runtime and technique once on three models, and writes docs/techniques.md."""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import shorten

from autotune.backends import adapt
from autotune.host.hardware import detect_hardware
from autotune.recipe import Recipe
from autotune.trial import Result
from benchmarks.recording import MODELS, Recording

PAGE = Path(__file__).parents[1] / "docs/techniques.md"
_ort, _openvino = partial(Recipe, "onnxruntime", fusion=True), partial(Recipe, "openvino")
TECHNIQUES = {
    "PyTorch": {
        "Eager fp32, the original": Recipe(),
        "bf16 weights": Recipe(precision="bf16"),
        "bf16 autocast": Recipe(precision="bf16", options=("autocast",)),
        "bf16, a quarter of the layers spared": Recipe(precision="bf16", spared=0.25),
        "Channels-last": Recipe(options=("channels-last",)),
        "BatchNorm folded": Recipe(options=("folded",)),
        "TorchScript, frozen": Recipe(fusion=True),
        "`torch.compile`": Recipe(options=("compiled",)),
        "Dynamic int8": Recipe(quantization="dynamic"),
        "TF32": Recipe(precision="tf32"),
        "2:4 sparsity": Recipe(precision="fp16", options=("two-of-four",)),
    },
    "AOTInductor": {
        "fp32": Recipe("inductor"),
        "torchao int8": Recipe("inductor", "dynamic"),
        "torchao int4": Recipe("inductor", "int4"),
        "PT2E static int8": Recipe("inductor", "static"),
        "torchao fp8": Recipe("inductor", "fp8"),
    },
    "ONNX Runtime": {
        "All graph optimisations": _ort(),
        "Extended": _ort(options=("extended",)),
        "Basic": _ort(fusion=False),
        "None": _ort(fusion=False, options=("unoptimised",)),
        "Transformer fusions": _ort(options=("transformer",)),
        "Dynamic int8": _ort("dynamic"),
        "Dynamic int8, per tensor": _ort("dynamic", options=("per-tensor",)),
        "Smoothed int8": _ort("smoothed"),
        "Static int8": _ort("static"),
        "Static int8, percentile": _ort("static", options=("percentile",)),
        "Static int8, entropy": _ort("static", options=("entropy",)),
        "Static int8, a quarter spared": _ort("static", spared=0.25),
        "int4 weights": _ort("int4"),
        "In parts": _ort(options=("parts",)),
        "Pruned 30%, not recovered": _ort(pruning=0.3),
        "Smallest 30% of weights zeroed": _ort(sparsity=0.3),
        "TensorRT": _ort(options=("tensorrt",)),
    },
    "OpenVINO": {
        "fp32": _openvino(),
        "bf16": _openvino(precision="bf16"),
        "fp16": _openvino(precision="fp16"),
        "int8 weights": _openvino("dynamic"),
        "int4 weights": _openvino("int4"),
        "Static int8, with SmoothQuant": _openvino("static"),
        "Static int8, a quarter spared": _openvino("static", spared=0.25),
    },
}
INTRODUCTION = """\
# Techniques, one by one

`python -m benchmarks.techniques DATA` writes this page. Each cell is one trial at one row a call:
the speed over eager PyTorch, the share of the accuracy kept, and the CPU seconds of the build, with the
steps that it shares with earlier rows left out. The three columns are scored on {rows} labelled rows.
Each runtime's variants are timed in turns with the original for a second each, so ratios within a fifth
are ties. No cell has met the gate.

Hardware: {hardware}, on a shared host.
The versions are those in `constraints.txt`. The letters are UCI Letter Recognition (Frey and Slate 1991);
[Benchmarks](benchmarks.md) credits the other data. Downsampling, recovery, cascades and streams work in
combination, and are measured there. The launches need a GPU.
"""


def measure(name: str, data: Path, work: Path) -> tuple[int, dict[Recipe, str]]:
    """The rows scored, and each technique's cell."""
    recording = Recording(name, data, work)
    hardware, facts = recording.bench.builder.hardware, recording.bench.builder.bundle.facts
    original, cells = Recipe(threads=len(hardware.cores)), {}
    for group in TECHNIQUES.values():
        answers = {
            asked: adapt(replace(asked, threads=original.threads), hardware, facts)
            for asked in group.values()
        }
        recipes = [each for each in answers.values() if isinstance(each, Recipe)]
        recording.add(recipes)
        working = [each for each in recipes if not recording.results[each].failure]
        timings = recording.in_turns(list(dict.fromkeys([original, *working])))
        speedups = {e: timings[original].mean_ms / timings[e].mean_ms for e in working}
        for asked, each in answers.items():
            cells[asked] = (
                each[0].upper() + each[1:]
                if isinstance(each, str)
                else _cell(recording.results[each], speedups.get(each))
            )
    return facts.rows["search"], cells


def _cell(result: Result, speedup: float | None) -> str:
    if result.failure:
        cause = result.failure.cause.split(": ", 1)[-1].replace("|", "/")
        return "Refused: " + shorten(cause, 100, placeholder=" ...")
    kept = f"{result.quality.kept:.1%}" if result.quality else "too slow to score"
    cell = f"{speedup:.2f}x, {kept}, {result.build_s:.0f} s"
    if result.compressed_mb:
        cell += f"; {result.compressed_mb:.3g} MB compressed from {result.artifact_mb:.3g}"
    return cell


def page(measured: dict[str, tuple[int, dict[Recipe, str]]]) -> str:
    machine = detect_hardware(may_use_gpu=False).describe()
    hardware = f"{machine['cores']} cores of {machine['cpu']} ({machine['cpu_flags']})"
    rows = " / ".join(str(count) for count, _ in measured.values())
    lines = [INTRODUCTION.format(rows=rows, hardware=hardware)]
    for runtime, group in TECHNIQUES.items():
        lines += [f"| {runtime} | {' | '.join(map(MODELS.__getitem__, measured))} |"]
        lines += ["|---" * (1 + len(measured)) + "|"]
        for title, recipe in group.items():
            cells = [found[recipe] for _, found in measured.values()]
            lines.append(f"| {title} | {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with sentiment/, photos/ and letters/")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--keep", type=Path, help="work here, and reuse the trials in it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.keep or Path(scratch)).resolve()
        measured = {e: measure(e, arguments.data.resolve(), work / e) for e in arguments.models}
    PAGE.write_text(page(measured))


if __name__ == "__main__":
    main()
