from dataclasses import replace

import optuna
import pytest

from autotune.agent.allowed import Ladders
from autotune.agent.costs import Costs
from autotune.agent.shrinking import Shrinker
from autotune.backends.builder import Builder
from autotune.errors import InputError
from autotune.host.hardware import Gpu
from autotune.recipe import Recipe, Round
from autotune.trial import Failure, Result, scored
from autotune.tuning.study import Study
from tests.figures import goal, measurement, quality, result
from tests.plans import HARDWARE, plan, planner_for


def values(recipes, name):
    return {getattr(recipe, name) for recipe in recipes}


def test_the_default_space_varies_every_dimension(bundle):
    planned = plan(bundle, objective="throughput")
    recipes = planned.recipes
    for name in (
        "runtime",
        "quantization",
        "pruning",
        "fusion",
        "batch_size",
        "threads",
        "streams",
    ):
        assert len(values(recipes, name) - {None}) > 1
    assert len(planned.ladders.escalation) > 1
    assert plan(bundle, objective="memory").ladders.escalation == [0]
    assert values(recipes, "precision") == {"fp32", "bf16", "fp16"}


def test_what_cannot_run_or_would_be_ignored_is_absent(bundle):
    recipes = plan(bundle, replace(HARDWARE, flags=[], cores=[0])).recipes
    openvino = [recipe for recipe in recipes if recipe.runtime == "openvino"]
    assert (values(openvino, "precision"), values(openvino, "fusion")) == ({"fp32"}, {None})
    assert [values(recipes, name) for name in ("threads", "batch_size", "streams")] == [
        {1},
        {1},
        {None},
    ]
    on_gpu = plan(bundle, replace(HARDWARE, gpu=Gpu("test", "GPU-0", (7, 5)))).recipes
    assert [values(on_gpu, name) for name in ("runtime", "precision", "quantization")] == [
        {"torch", "inductor"},
        {"fp32", "fp16"},
        {"none"},
    ]
    assert (values(recipes, "launch"), values(recipes, "quantization") & {"fp8"}) == (
        {"plain"},
        set(),
    )


@pytest.mark.parametrize("gpu", [None, Gpu("test", "GPU-0", (9, 0))])
def test_the_default_space_fits_a_large_machine(bundle, gpu):
    large = replace(HARDWARE, cores=list(range(96)), gpu=gpu)
    assert 96 in values(plan(bundle, large, objective="throughput").recipes, "threads")


def test_a_batch_that_does_not_fit_is_followed_by_a_smaller_one(bundle):
    hardware = replace(HARDWARE, gpu=Gpu("test", "GPU-0", (9, 0)))
    planner, results = planner_for(bundle, hardware, "throughput"), []
    while not results or results[-1].recipe.batch_size != 64:
        recipe = planner.propose([], 60).recipe
        too_large = Result(recipe, failure=Failure("memory", "out of memory"))
        results.append(too_large if recipe.batch_size > 64 else result(recipe))
        planner.observe(results[-1])
    assert results[1].recipe.batch_size == 256
    assert results[-1].recipe == replace(results[1].recipe, batch_size=64)


def test_a_cut_whose_confidence_fell_is_tempered(bundle):
    whole = Recipe("onnxruntime")
    unsure = replace(quality(0.99, 0.2), regrets=(0.001,) * 100, confidence_shift=-0.02)
    results = [result(whole), Result(replace(whole, pruning=0.5), measurement(0.5), unsure)]
    ladders = Ladders([0, 0.5], [0], [0, 0.1], recovery=False)
    proposals = Shrinker(ladders, goal(), bundle.facts, results).cascades()
    assert {each.recipe for each in proposals} == {replace(whole, pruning=0.5, tempered=True)}


def test_limits_decide_the_size_of_a_call(bundle):
    limited = plan(bundle, limits={"batch_size": 10})
    assert (limited.request_rows, values(limited.recipes, "batch_size")) == (10, {1, 8, 10})
    assert plan(bundle, objective="throughput").request_rows == 256
    assert plan(bundle, objective="throughput", limits={"p99_ms": 5}).request_rows is None


@pytest.mark.parametrize("preset", ["quick", "lossless"])
def test_presets_narrow_the_default(bundle, preset):
    assert set(plan(bundle, space=preset).recipes) < set(plan(bundle).recipes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prunning: [0]", "did you mean `pruning`"),
        ("pruning: [1]", "less than 1"),
        ("runtime: [tvm]", "tvm is not one of"),
        ("runtime: torch\nquantization: static", "No recipe"),
    ],
)
def test_bad_spaces(bundle, tmp_path, text, message):
    (tmp_path / "space.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        plan(bundle, space=str(tmp_path / "space.yaml"))


def exhaust(bundle, database, outcome, ladders=None, seconds=0):
    """Every recipe that is proposed, in order, when trials end as `outcome` says."""
    planned = plan(bundle, space="default", limits={"batch_size": 1})
    recipes = [each for each in planned.recipes if each.threads == 2]
    if ladders is None:
        ladders = Ladders([0, 0.5], [0], [0], recovery=False)
        recipes = [each for each in recipes if each.pruning in ladders.pruning]
    study = Study(database, "study", recipes, goal())
    ladders = replace(ladders, recovery=ladders.recovery and seconds > 1)
    planner, results = planner_for(bundle, recipes=recipes, ladders=ladders), []
    while proposal := planner.propose([], 3600):
        if seconds and "sampler" in proposal.reason:
            break
        results.append(outcome(proposal.recipe))
        planner.observe(results[-1])
        study.record(results[-1], proposal.reason)
    assert [entry.result for entry in Study(database, "study", recipes, goal()).entries] == results
    return [each.recipe for each in results], recipes


def test_everything_is_tried_once_and_the_usual_winners_first(bundle, tmp_path):
    tried, recipes = exhaust(bundle, tmp_path / "a.db", result)
    assert sorted(map(str, tried)) == sorted(map(str, recipes))
    assert tried[0] == Recipe(threads=2)
    assert {recipe.runtime for recipe in tried[1:5]} == {"onnxruntime", "openvino"}
    study = optuna.load_study(study_name="study", storage=f"sqlite:///{tmp_path}/a.db")
    assert (len(study.directions), len(study.trials)) == (3, len(tried))
    assert study.best_trials


def test_a_model_that_cannot_be_exported_is_tried_in_parts(bundle, tmp_path):
    def outcome(recipe):
        if recipe.runtime == "torch" or "parts" in recipe.options:
            return result(recipe)
        step = Builder(bundle, HARDWARE).folders(recipe)[0].name
        return Result(recipe, failure=Failure("error", "data-dependent", step))

    ladders = Ladders([0], [0], [0], recovery=False, options=["parts"])
    tried, _ = exhaust(bundle, tmp_path / "a.db", outcome, ladders, seconds=1)
    assert {(e.runtime, e.quantization) for e in tried if e.options} >= {
        ("openvino", "static"),
        ("onnxruntime", "none"),
    }


def test_int8_that_misses_the_floor_spares_layers_until_it_holds(bundle, tmp_path):
    def outcome(recipe):
        if (recipe.runtime, recipe.quantization) == ("openvino", "static"):
            return result(recipe, ms=0.2 + recipe.spared, kept=min(0.9 + 0.4 * recipe.spared, 1))
        return result(recipe)

    ladders = Ladders([0], [0], [0], recovery=False, spared=[0, 0.1, 0.25, 0.5])
    tried, _ = exhaust(bundle, tmp_path / "a.db", outcome, ladders, seconds=1)
    spared = [each.spared for each in tried if each.spared and each.runtime == "openvino"]
    assert list(dict.fromkeys(spared)) == [0.1, 0.25]


def test_switches_wait_until_cuts_and_recovery_are_done(bundle, tmp_path):
    wide = plan(bundle).ladders
    before, after = (
        exhaust(bundle, tmp_path / f"{at}.db", unsure_when_cut, ladders, 3600)[0]
        for at, ladders in enumerate([replace(wide, options=(), spared=()), wide])
    )
    assert after[: len(before)] == before
    first_switch = next(each for each in after if each.options)
    assert (first_switch.is_cut, first_switch.fallback) == (True, None)


def test_what_is_left_out_has_its_reason(bundle):
    left_out = plan(bundle).left_out
    assert {left_out[name] for name in ("fp8", "tf32", "graphs", "tensorrt", "two-of-four")} == {
        "needs a GPU"
    }
    assert left_out["transformer"] == "needs a transformer"


def test_a_failed_build_and_ruinous_pruning_rule_out_their_families(bundle, tmp_path):
    def outcome(recipe):
        if recipe.runtime == "onnxruntime" and not recipe.pruning:
            export = Builder(bundle, HARDWARE).folders(recipe)[0].name
            return Result(recipe, failure=Failure("crash", "boom", step=export))
        return result(recipe, kept=0.5 if recipe.pruning else 1.0)

    tried, _ = exhaust(bundle, tmp_path / "a.db", outcome)
    assert sum(recipe.runtime == "onnxruntime" and not recipe.pruning for recipe in tried) == 1
    assert sum(recipe.pruning > 0 for recipe in tried) <= 2


def unsure_when_cut(recipe):
    """Deeper cuts are faster and unsure of more rows. Recovery makes up for some of that."""
    ms = {"dynamic": 4.0, "static": 8.0}.get(recipe.quantization, 10.0) + 9 * (
        recipe.runtime == "torch"
    )
    unsure = 0 if recipe.fallback else round(80 * recipe.pruning**5 / (1 + len(recipe.recovery)))
    regrets = tuple(0.002 * max(unsure - at, 0) for at in range(100))
    ms = ms * (1 - 0.9 * recipe.pruning) + 4 * recipe.escalation
    return Result(recipe, measurement(ms), replace(quality(1 - regrets[0], 0.1), regrets=regrets))


def test_cuts_become_cascades_and_a_longer_budget_buys_a_faster_one(bundle, tmp_path):
    def fastest(seconds):
        ladders = plan(bundle).ladders
        tried, _ = exhaust(bundle, tmp_path / f"{seconds}.db", unsure_when_cut, ladders, seconds)
        safe = [e for e in scored(map(unsure_when_cut, tried)) if e.quality.regret() < 0.01]
        return min(safe, key=lambda each: each.measurement.timing.mean_ms)

    short, long = fastest(1), fastest(3600)
    assert short.recipe.fallback.quantization == "dynamic"
    assert (bool(short.recipe.recovery), bool(long.recipe.recovery)) == (False, True)
    assert long.measurement.timing.mean_ms < short.measurement.timing.mean_ms < 3


def test_after_a_cut_that_lost_too_much_the_next_lies_halfway(bundle):
    whole = Recipe("onnxruntime")
    results = [result(whole), result(replace(whole, pruning=0.6), ms=0.5, kept=0.5)]
    ladders = Ladders([0, 0.05, 0.1, 0.3, 0.5, 0.6, 0.7], [0], [0], recovery=False)
    cuts = Shrinker(ladders, goal(), bundle.facts, results).cuts()
    assert next(cut.recipe.pruning for cut in cuts if "another" in cut.reason) == 0.3


def test_a_harmless_cut_goes_deeper_though_the_host_slowed_its_timing(bundle):
    whole = Recipe("onnxruntime")
    cuts = {0.05: 1.3, 0.1: 1.4}
    results = [result(whole), *(result(replace(whole, pruning=e), ms) for e, ms in cuts.items())]
    ladders = Ladders([0, 0.05, 0.1, 0.2], [0], [0], recovery=False)
    proposals = Shrinker(ladders, goal(), bundle.facts, results).cuts()
    assert [each.recipe.pruning for each in proposals] == [0.2]


def test_int8_that_changes_answers_is_hedged_with_a_precise_second_stage(bundle):
    int8, bf16 = Recipe("openvino", "static"), Recipe("openvino", precision="bf16")
    regrets = tuple(0.0005 * max(8 - at, 0) for at in range(100))
    lossy = Result(int8, measurement(1.0), replace(quality(0.99, 0.2), regrets=regrets))
    ladders = Ladders([0], [0], [0, 0.05, 0.1], recovery=False)
    [hedge] = Shrinker(ladders, goal(), bundle.facts, [lossy, result(bf16, ms=2.0)]).cascades()
    assert hedge.recipe == replace(int8, escalation=0.1, fallback=bf16)


def unsure(recipe, ms, step, rows, drift=0.2):
    regrets = tuple(step * max(rows - at, 0) for at in range(100))
    return Result(recipe, measurement(ms), replace(quality(0.99, drift), regrets=regrets))


def test_a_safe_cascade_passes_its_rows_to_a_model_as_safe(bundle):
    int8, bf16 = Recipe("openvino", "static"), Recipe("openvino", precision="bf16")
    cut = unsure(replace(int8, downsampling=0.25), 0.5, 0.001, 10)
    results = [unsure(int8, 1.0, 0.0005, 8), result(bf16, ms=2.0), cut]
    ladders = Ladders([0], [0, 0.25], [0, 0.05, 0.1], recovery=False)
    proposals = Shrinker(ladders, goal(), bundle.facts, results).cascades()
    found = {(e.recipe.escalation, e.recipe.fallback) for e in proposals if e.recipe.is_cut}
    assert found == {(0.05, int8), (0.1, bf16)}


@pytest.mark.parametrize(("smoothed_ms", "second"), [(1.3, "smoothed"), (1.5, "dynamic")])
def test_of_two_second_stages_as_fast_the_closer_to_the_original_is_taken(
    bundle, smoothed_ms, second
):
    dynamic, smoothed = Recipe("onnxruntime", "dynamic"), Recipe("onnxruntime", "smoothed")
    cut = unsure(replace(dynamic, pruning=0.5), 0.4, 0.001, 10)
    results = [unsure(dynamic, 1.0, 0, 0), cut]  # which few rows showed no fault of
    for recipe, ms in (
        (smoothed, smoothed_ms),
        (smoothed.with_option("transformer"), smoothed_ms - 0.02),
    ):
        results.append(unsure(recipe, ms, 0.0001, 1, drift=0.1))
    ladders = Ladders([0, 0.5], [0], [0, 0.05, 0.1], recovery=False)
    proposals = Shrinker(ladders, goal(), bundle.facts, results).cascades()
    assert {each.recipe.fallback for each in proposals} == {Recipe("onnxruntime", second)}


@pytest.mark.parametrize(("seconds", "goes_on"), [((9, 9, 9), True), ((9, 10, 11), False)])
def test_recovery_ends_after_three_fruitless_rounds_not_three_variants_of_one(
    bundle, seconds, goes_on
):
    whole = Recipe("onnxruntime")
    results = [result(whole), result(replace(whole, pruning=0.5), ms=0.5)]
    for quantization, each in zip(("none", "dynamic", "smoothed"), seconds, strict=True):
        recipe = Recipe("onnxruntime", quantization, 0.7, recovery=(Round(0.7, each),))
        results.append(result(recipe, ms=0.3, kept=0.5))
    shrinker = Shrinker(Ladders([0, 0.5, 0.7], [0], [0], True), goal(), bundle.facts, results)
    proposals = shrinker.recoveries(3600, [], 0.001, Costs(Builder(bundle, HARDWARE)))
    assert bool(list(proposals)) == goes_on
