"""What a search prints when it ends."""

from rich import box
from rich.console import Console
from rich.table import Table

from autotune.phrases import counted, figure
from autotune.tracking.store import shared_uri
from autotune.trial import Scored
from autotune.tuning.budget import format_duration
from autotune.tuning.gate.decision import Approved
from autotune.tuning.outcome import Outcome

FRONT_ROWS = 6


def print_summary(outcome: Outcome, console: Console) -> None:
    failed = f", {outcome.failed} failed" if outcome.failed else ""
    ending = "; nothing was left to try" if outcome.exhausted else ""
    console.print(
        f"\n{counted(outcome.trials, 'trial')} in {format_duration(outcome.elapsed_s)}{failed}{ending}."
    )
    console.print(_front(outcome))
    _print_findings(outcome, console)
    console.print()
    for sentence in verdict(outcome):
        console.print(sentence, style="bold", soft_wrap=True)
    for kind, other in outcome.others.items():
        said = f"the search failed: {other}" if isinstance(other, str) else " ".join(verdict(other))
        console.print(f"On {kind}, as `champion-{kind}`: {said}", soft_wrap=True)
    console.print("\n  import mlflow")
    if not shared_uri():
        console.print('  mlflow.set_tracking_uri("sqlite:///.autotune/mlflow.db")')
    console.print(f'  model = mlflow.pyfunc.load_model("{outcome.model_uri}")', soft_wrap=True)


def print_choice(outcome: Outcome, console: Console) -> None:
    """Of one trial that was taken through the gate."""
    _print_findings(outcome, console)
    for sentence in verdict(outcome, chosen=True):
        console.print(sentence, style="bold", soft_wrap=True)


def _print_findings(outcome: Outcome, console: Console) -> None:
    for variant, finding in outcome.promotion.decision.findings.items():
        console.print(f"  {variant}: {finding}", soft_wrap=True)


def _front(outcome: Outcome) -> Table:
    table = Table(box=box.SIMPLE, pad_edge=False)
    table.add_column("Pareto front, on search rows")
    for heading in ("ms a row", "speed-up", "MB", "kept"):
        table.add_column(heading, justify="right", no_wrap=True)

    def add(name: str, result: Scored) -> None:
        ms = result.measurement.steady_ms
        speedup = outcome.original.measurement.steady_ms / ms
        memory_mb = result.measurement.memory_mb
        table.add_row(
            name, figure(ms), f"{speedup:.2f}x", f"{memory_mb:.0f}", f"{result.quality.kept:.2%}"
        )

    for result in [each for each in outcome.front if each != outcome.original][:FRONT_ROWS]:
        add(str(result.recipe), result)
    add("original", outcome.original)
    return table


def _departures(winner: Approved) -> list[str]:
    wording = {
        "output_error": "mean error {:.1%}",
        "box_agreement": "{:.1%} of the boxes agree",
        "top1_agreement": "the same top class on {:.1%} of the rows",
        "worst_class_recall_change": "the worst class's recall {:+.1%}",
    }
    found = [wording[name].format(value) for name, value in winner.verdict.differences.items()]
    sentences = [f"Its outputs differ from the original's: {', '.join(found)}."] if found else []
    if (rate := winner.measurement.escalation_rate) is not None:
        name, tail_ms = list(winner.measurement.timing.percentiles_ms.items())[-1]
        sentences.append(
            f"It passes {rate:.0%} of the holdout's rows to its second stage; its {name} is "
            f"{figure(tail_ms)} ms."
        )
    return sentences


def verdict(outcome: Outcome, chosen: bool = False) -> list[str]:
    promotion, decision = outcome.promotion, outcome.promotion.decision
    champion, candidate, winner = promotion.champion, promotion.candidate, decision.winner
    sentences = []
    if winner and (version := champion if promotion.promoted else candidate):
        after, before = winner.measurement, decision.original
        done = "Promoted" if promotion.promoted else "For your sign-off, `candidate` is"
        sentences.append(
            f"{done} {winner.entrant.recipe} as version {version.number}: {winner.speedup:.2f}x the "
            f"original's speed ({figure(after.timing.ms_per_row)} ms a row against "
            f"{figure(before.timing.ms_per_row)}; {after.memory_mb:.0f} MB against {before.memory_mb:.0f}). "
            f"It {winner.verdict.reason}."
        )
        sentences += _departures(winner)
    else:
        if decision.champion_stands:
            why = "no variant beat the champion at the gate"
        elif decision.findings:
            why = "no finalist passed the gate"
        else:
            why = (
                "no variant was both accurate enough and better than the original within the limits"
            )
        sentences.append(f"Nothing was promoted: {why}.")
        if champion:
            what = (
                champion.provenance.recipe
                if chosen or decision.champion_stands or promotion.withheld
                else "the original"
            )
            sentences.append(f"The champion is version {champion.number}, {what}.")
    if promotion.withheld:
        sentences.append(
            f"The champion has not moved, since {promotion.withheld}. "
            "`autotune promote candidate` signs the result off."
        )
    if promotion.replaced:
        sentences.append(f"Version {promotion.replaced.number} is now `previous`.")
    if candidate and not (winner and promotion.withheld):
        proof = ", but the data is too thin to prove its accuracy" if decision.candidate else ""
        sentences.append(
            f"`candidate` is version {candidate.number}, {candidate.provenance.recipe}: "
            f"{candidate.speedup:.2f}x the original's speed{proof}."
        )
    return sentences
