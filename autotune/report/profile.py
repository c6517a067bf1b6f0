"""What `autotune profile` prints."""

from rich.console import Console

from autotune.phrases import figure
from autotune.report.display import table
from autotune.tuning.profiling import Profiled

SHOWN = 8


def print_profile(profiled: Profiled, console: Console) -> None:
    profile = profiled.profile
    total_ms = sum(profile.stages_ms.values())
    stages = [(name, figure(ms), f"{ms / total_ms:.0%}") for name, ms in profile.stages_ms.items()]
    console.print(table(("Stage", "ms a row", "share"), stages))
    listed = {
        "Operator": profile.operators[:SHOWN],
        "Module": profile.modules[:SHOWN],
        "Copy or synchronisation": [*profile.copies, *profile.synchronisations],
    }
    for title, costs in listed.items():
        rows = [(e.name, f"{e.calls:.0f}", figure(e.ms), f"{e.allocated_mb:.2f}") for e in costs]
        if rows:
            console.print(table((title, "calls", "profiled ms", "MB allocated"), rows))
    rates = [(str(size), f"{rate:,.1f}") for size, rate in profile.rows_per_s.items()]
    console.print(table(("Batch size", "rows a second"), rates))
    console.print(
        f"Cold start {profile.cold_start_ms:,.0f} ms; a warm call {figure(profile.warm_ms)} ms."
    )
    console.print(f"The Chrome trace is {profiled.trace}, and in MLflow.\n", soft_wrap=True)
    console.print(" ".join(profile.sentences()), style="bold")
