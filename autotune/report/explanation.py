"""In a screenful: what a search tried, what it ruled out, and what more would probably buy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from textwrap import shorten

from autotune.agent.exclusions import is_crash
from autotune.agent.shrinking import FIRST_ROUND_ROWS, ROUND_S
from autotune.phrases import counted
from autotune.recipe import Recipe
from autotune.report.record import Record
from autotune.trial import STOPPED, Scored, scored
from autotune.tuning.budget import format_duration
from autotune.tuning.study import Entry
from autotune.workload.splits import ENOUGH_UNLABELLED

MOST_LINES = {"Tried": 8, "Ruled out": 6, "Slower than expected": 3}
CAUSE_CHARACTERS = 110
NOTABLE_GAIN, FEW_TRIALS = 1.1, 8


def explain(record: Record) -> dict[str, list[str]]:
    """Sentences by heading."""
    sections = {
        "Result": _result(record),
        "Tried": _tried(record),
        "Ruled out": _ruled_out(record),
        "Slower than expected": _slower(record),
        "More budget": _more_budget(record),
        "More data": _more_data(record),
    }
    found = {}
    for heading, sentences in sections.items():
        lines, most = list(sentences), MOST_LINES.get(heading, 4)
        if len(lines) > most:
            lines[most - 1 :] = [f"And {len(lines) - most + 1} more: see `autotune trials`."]
        found[heading] = lines
    return {heading: lines for heading, lines in found.items() if lines}


def _result(record: Record) -> Iterator[str]:
    dossier, trials = record.dossier, counted(len(record.entries), "trial")
    budget = format_duration(dossier.budget_s)
    yield f"{dossier.config.name}: {dossier.state}, with {trials} on a budget of {budget}."
    if champion := (dossier.outcome or {}).get("champion"):
        yield (
            f"The champion is version {champion['version']}, {champion['label']}, which the gate "
            f"timed at {champion['speedup']:.2f}x the original's speed."
        )
    yield from [" ".join(dossier.profile[:2])] if dossier.profile else []


def _tried(record: Record) -> Iterator[str]:
    """The best of each technique, the best first."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in record.entries:
        if entry.result.quality and entry.result.recipe != record.dossier.original:
            groups[_technique(entry.result.recipe)].append(entry)

    def merit(entry: Entry) -> tuple[bool, float]:
        return record.evidence.goal.has_hope(*scored([entry.result])), record.gain(
            entry.result
        ) or 0

    best = {technique: max(entries, key=merit) for technique, entries in groups.items()}
    for technique in sorted(best, key=lambda each: merit(best[each]), reverse=True):
        entry, count = best[technique], len(groups[technique])
        [result] = scored([entry.result])
        yield (
            f"{merit(entry)[1]:5.2f}x, keeps {result.quality.kept:7.2%}  {technique} "
            f"(trial {entry.number}{f', the best of {count}' * (count > 1)})"
        )


def _technique(recipe: Recipe) -> str:
    cuts = {
        "pruned": recipe.pruning,
        "downsampled": recipe.downsampling,
        "inherited": recipe.inherited,
        "recovered": recipe.recovery_s,
        "in a cascade": recipe.fallback,
    }
    arithmetic = Recipe(quantization=recipe.quantization, precision=recipe.precision).arithmetic
    return ", ".join([f"{recipe.runtime} {arithmetic}", *(name for name in cuts if cuts[name])])


def _ruled_out(record: Record) -> Iterator[str]:
    goal, results = record.evidence.goal, [entry.result for entry in record.entries]
    outcome = record.dossier.outcome or {}
    for variant in outcome.get("refused", [])[:2]:
        yield f"{variant}, at the gate: {_brief(outcome['gate'][variant].rpartition('; ')[2])}."
    causes: dict[str, list[Recipe]] = defaultdict(list)
    for result in results:
        if failure := result.failure:
            scope = ", and its family" * is_crash(failure)
            scope += ", and all that share its build" * bool(failure.step)
            causes[f"{scope}: {_brief(failure.cause)}"].append(result.recipe)
    yield from (_names(recipes) + cause for cause, recipes in causes.items())
    lossy = [each for each in scored(results) if goal.shortfall(each.recipe, each.quality) > 0]
    if whole := [each for each in lossy if not each.recipe.is_cut]:
        most = max(each.quality.kept for each in whole)
        yield f"{_names(e.recipe for e in whole)}: keeps at most {most:.1%}, so it is not cut."
    if cuts := [each for each in lossy if each.recipe.is_cut and not each.recipe.recovery]:
        gentlest = min(cuts, key=lambda each: each.recipe.pruning + each.recipe.downsampling)
        yield f"{gentlest.recipe} and deeper cuts lose too much without a cascade or recovery."
    if over := [
        e.recipe for e in scored(results) if max([0, *goal.excesses(e.measurement).values()])
    ]:
        yield f"{_names(over)}: over a limit."
    if stopped := [result.recipe for result in results if result.stopped]:
        yield f"{_names(stopped)}: {STOPPED}."
    if left_out := record.dossier.left_out:
        yield f"This model or machine cannot run {', '.join(left_out)}."


def _slower(record: Record) -> Iterator[str]:
    reasons: dict[str, list[Recipe]] = defaultdict(list)
    for entry in record.entries:
        if diagnosis := record.diagnosis(entry.result):
            reasons[diagnosis].append(entry.result.recipe)
    return (f"{_names(recipes)}: {reason}." for reason, recipes in reasons.items())


def _more_budget(record: Record) -> Iterator[str]:
    dossier, leaders = record.dossier, record.evidence.leaders()
    if not dossier.outcome or not leaders:
        yield from ["The same search command resumes it."] * (dossier.state == "stopped")
        return
    if dossier.outcome["exhausted"]:
        yield "Nothing: all that is plausible in this space was tried."
        return
    results = scored(entry.result for entry in record.entries)
    yield _trend(record, results) if len(results) >= FEW_TRIALS else "Much: few trials could run."
    if pending := list(dict.fromkeys([*map(str, record.unfinished), *dossier.postponed])):
        yield f"Next would come {pending[0]}; the same command resumes the search."
    cuts = [each for each in results if each.recipe.is_cut and not each.recipe.fallback]
    if dossier.recovers and not any(each.recipe.recovery for each in results):
        round_s = min(max(FIRST_ROUND_ROWS * dossier.facts.row_s, ROUND_S[0]), ROUND_S[-1])
        prize = max((record.gain(each) or 0 for each in cuts), default=0)
        beyond = prize > NOTABLE_GAIN * (record.gain(leaders[0]) or 0)
        yield f"No cut was recovered; a round takes about {format_duration(round_s)}." + (
            f" If it mends the fastest cut, that gives {prize:.1f}x." * beyond
        )
    if (used := dossier.facts.rows["holdout"]) < (held := dossier.facts.holdout_available):
        yield f"The gate would use up to {held:,} holdout rows, not {used:,}, and so prove more."


def _trend(record: Record, results: Sequence[Scored]) -> str:
    hopeful = record.evidence.goal.has_hope
    gains = [record.gain(each) or 1 if hopeful(each) else 1 for each in results]
    late = max(gains) / max(gains[: (len(gains) + 1) // 2])
    if late > NOTABLE_GAIN:
        return f"Probably more: the later half of the trials still gained {late - 1:.0%}."
    return f"Little from more such trials: their later half gained {late - 1:.0%}."


def _more_data(record: Record) -> Iterator[str]:
    facts, outcome = record.dossier.facts, record.dossier.outcome or {}
    if outcome.get("rows_needed"):
        candidate = outcome["candidate"]
        yield (
            f"About {outcome['rows_needed']:,} holdout rows, not {facts.rows['holdout']:,}, would "
            f"settle the candidate, which runs at {candidate['speedup']:.2f}x."
        )
    elif not facts.labelled and facts.scoring.task == "classes":
        yield "Labels would allow bolder variants: without them, each changed answer is a loss."
    elif facts.search_labelled:
        yield f"With {ENOUGH_UNLABELLED} unlabelled rows, the gate gets every label, and proves more."
    if record.dossier.recovers and facts.rows["training"] < FIRST_ROUND_ROWS // 10:
        yield f"Recovery has {facts.rows['training']:,} rows; more unlabelled ones allow deeper cuts."


def _names(recipes: Iterable[Recipe]) -> str:
    first, *others = recipes
    return f"{first}{f' and {len(others)} more' * bool(others)}"


def _brief(text: str) -> str:
    return shorten(text, CAUSE_CHARACTERS, placeholder=" ...")
