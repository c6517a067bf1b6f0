"""What the planner makes of the profile, the clock, failures and earlier searches."""

import random
from dataclasses import replace

import hypothesis
import hypothesis.strategies as some
import pytest

from autotune.agent import memory
from autotune.agent.allowed import Wish
from autotune.agent.diagnosis import why_slower
from autotune.agent.evidence import MOST_NOTABLE, Evidence
from autotune.agent.opening import Opening
from autotune.backends.builder import Builder
from autotune.cli.searching import parse_wish
from autotune.errors import InputError
from autotune.host.hardware import Gpu
from autotune.measure import profile as stages
from autotune.measure.profile import Cost, Profile
from autotune.recipe import Recipe, Round
from autotune.trial import Failure, Result, scored
from autotune.tuning.pareto import pareto_front
from tests.figures import goal, measurement, quality, result
from tests.plans import HARDWARE, allowed_for, planner_for

ORT = Recipe("onnxruntime", fusion=True, threads=2)


def profile(operator, model_ms=30.0, after_ms=0.0):
    stages_ms = {stages.LOADING: 0, stages.PREPROCESSING: 0, stages.POSTPROCESSING: after_ms}
    operators = [Cost(operator, 1, 0.9 * model_ms, 0), Cost("aten::gelu", 1, 0.1 * model_ms, 0)]
    return Profile(stages_ms | {stages.MODEL: model_ms}, operators, [], [], [], None, {1: 1})


def opening(bundle, found, hardware=HARDWARE, objective="latency"):
    proposals = Opening(allowed_for(bundle, hardware, objective), objective, found).likely()
    return [each.recipe for each in proposals]


def run(planner, outcome, trials, seconds=3600):
    proposals = []
    while len(proposals) < trials and (proposal := planner.propose([], seconds)):
        proposals.append(proposal)
        planner.observe(outcome(proposal.recipe))
    return proposals


def test_the_opening_follows_the_profile(bundle):
    products, convolutions = (opening(bundle, profile(e)) for e in ("aten::addmm", "aten::conv2d"))
    assert "dynamic" in {each.quantization for each in products}
    assert {each.quantization for each in convolutions} == {"static", "none"}
    assert (products[0].quantization, products[0].threads, products[2]) == ("static", 2, ORT)
    tiny = opening(bundle, profile("aten::addmm", model_ms=0.05))
    assert (tiny[0].runtime, {each.threads for each in tiny}) == ("onnxruntime", {1})


def test_the_opening_follows_the_hardware(bundle):
    no_vnni = replace(HARDWARE, flags=["avx2", "avx512_bf16"])
    assert opening(bundle, profile("aten::addmm"), no_vnni)[0].precision == "bf16"
    for operator, expected in (
        ("aten::addmm", set()),
        ("aten::conv2d", {"openvino", "onnxruntime"}),
    ):
        likely = opening(bundle, profile(operator), no_vnni)
        assert {each.runtime for each in likely if each.quantization == "static"} == expected
    for capability, has_fp8 in (((8, 0), False), ((9, 0), True)):
        on_gpu = replace(HARDWARE, gpu=Gpu("test", "GPU-0", capability))
        formats = {each.quantization for each in opening(bundle, None, on_gpu, "throughput")}
        assert ("fp8" in formats) == has_fp8


def test_nothing_is_cut_where_postprocessing_takes_the_time(bundle):
    for after_ms, cuts in ((0.0, True), (0.95, False)):
        planner = planner_for(bundle, knows=[profile("aten::addmm", after_ms=after_ms)])
        planned = [each for each in run(planner, result, 15) if "sampler" not in each.reason]
        assert any(each.recipe.is_cut for each in planned) == cuts


def test_a_build_that_cannot_finish_gives_way_to_one_that_can(bundle):
    def outcome(recipe):
        return replace(result(recipe), steps_s={"openvino.convert": 100})

    planner = planner_for(bundle)
    runtimes = {each.recipe.runtime for each in run(planner, outcome, 10, seconds=50)}
    assert "openvino" not in runtimes and "onnxruntime" in runtimes
    assert {each.runtime for each in planner.postponed} == {"openvino"}


def test_crashes_of_one_cause_rule_out_what_they_share(bundle):
    def outcome(recipe):
        crashes = recipe.runtime == "torch" and recipe.precision == "fp16"
        return (
            Result(recipe, failure=Failure("error", "no kernel 7")) if crashes else result(recipe)
        )

    eager = [each for each in allowed_for(bundle).recipes if each.runtime == "torch"]
    ladders = replace(
        allowed_for(bundle).ladders, pruning=[0], recovery=False, options=(), spared=()
    )
    planner = planner_for(bundle, recipes=[e for e in eager if not e.pruning], ladders=ladders)
    tried = [each.recipe for each in run(planner, outcome, 200) if not each.recipe.is_cut]
    assert 1 <= sum(each.precision == "fp16" for each in tried) <= 2
    assert sum(each.precision == "bf16" for each in tried) >= 4


def test_the_sampler_leaves_what_is_out_of_reach(bundle):
    def outcome(recipe):
        return result(recipe, ms=20.0 if recipe.runtime == "torch" else 1.0)

    whole = [each for each in allowed_for(bundle).recipes if not each.pruning]
    ladders = replace(allowed_for(bundle).ladders, pruning=[0], recovery=False, options=())
    tried = [
        e.recipe for e in run(planner_for(bundle, recipes=whole, ladders=ladders), outcome, 200)
    ]
    eager = [each.numerics() for each in tried if each.runtime == "torch"]
    assert len(eager) == len(set(eager)) > 1
    assert {each for each in whole if each.runtime == "openvino"} <= set(tried)


@pytest.mark.parametrize(
    ("slow", "flags", "reason"),
    [
        (replace(ORT, threads=4), HARDWARE.flags, "thread overhead"),
        (replace(ORT, quantization="static"), ["avx2"], "no int8 dot product"),
        (replace(ORT, quantization="static"), HARDWARE.flags, "conversions between precisions"),
        (Recipe(precision="fp16", threads=2), HARDWARE.flags, "no fp16 instructions"),
    ],
)
def test_a_slower_variant_gets_its_likely_reason(bundle, slow, flags, reason):
    evidence, context = Evidence(goal(), Recipe(threads=2)), replace(HARDWARE, flags=flags)
    for each in (result(Recipe(threads=2), ms=2.0), result(ORT)):
        evidence.add(each)
    assert reason in why_slower(result(slow, ms=3.0), evidence, bundle.facts, context)
    assert why_slower(result(slow, ms=0.9), evidence, bundle.facts, context) is None


@hypothesis.settings(max_examples=5)
@hypothesis.given(some.integers())
def test_a_long_study_keeps_its_front_and_forgets_the_rest(seed):
    draw, evidence, results = random.Random(seed).random, Evidence(goal(), Recipe()), []
    for size in range(1, 300):
        found = measurement(1 + draw()), quality(0.96 + 0.04 * draw(), drift=draw())
        results.append(Result(Recipe(batch_size=size), *found))
        evidence.add(results[-1])
    hopefuls = list(filter(goal().has_hope, scored(results)))
    front = pareto_front(hopefuls, lambda each: (evidence.cost(each), each.quality.risk))
    assert len(evidence.notable) == MOST_NOTABLE
    assert {Recipe(), *(e.recipe for e in front)} <= {each.recipe for each in evidence.notable}


def test_a_new_version_starts_from_the_champion_with_one_round_of_recovery(bundle):
    rounds = (Round(0.4, 100), Round(0.6, 300))
    champion = replace(ORT, quantization="smoothed", pruning=0.6, recovery=rounds, threads=64)
    recalled = memory.recall(allowed_for(bundle), "latency", champion, [])
    tried = [e.recipe for e in run(planner_for(bundle, knows=[None, recalled]), result, 12, 500)]
    assert tried[1] == replace(champion.uncut(), threads=2)
    assert tried[2] == replace(champion, threads=2, recovery=(Round(0.6, 200),))

    def worse(recipe):
        return result(recipe, kept=0.5 if recipe.quantization == "smoothed" else 1.0)

    assert not run(planner_for(bundle, knows=[None, recalled]), worse, 3, 500)[2].recipe.is_cut


@pytest.mark.parametrize("kept", [1.0, 0.5])
def test_an_heir_is_trained_on_unless_it_lost_too_much(bundle, kept):
    def outcome(recipe):
        return result(recipe, 1.01 - recipe.pruning, kept if recipe.inherited else 1.0)

    champion = replace(ORT, pruning=0.6, recovery=(Round(0.6, 0),), inherited="older")
    recalled = memory.recall(allowed_for(bundle), "latency", champion, [], "old")
    tried = [e.recipe for e in run(planner_for(bundle, knows=[None, recalled]), outcome, 30, 500)]
    assert tried[2] == replace(champion, inherited="old")
    trained = next(each for each in tried if each.recovery_s)
    if kept == 1:
        assert (trained.inherited, trained.pruning) == ("old", 0.6)
        assert all(each.inherited for each in tried[: tried.index(trained)] if each.is_cut)
    else:
        assert trained == replace(ORT, pruning=0.6, recovery=(Round(0.6, 200),)) == tried[3]


@pytest.mark.parametrize("kept", [1.0, 0.5])
def test_the_last_champion_is_cut_afresh_only_if_its_heir_lost_too_much(bundle, kept):
    def outcome(recipe):
        return result(recipe, 1.01 - recipe.pruning, kept if recipe.inherited else 1.0)

    champion = replace(ORT, pruning=0.6, escalation=0.05, fallback=ORT.numerics())
    recalled = memory.recall(allowed_for(bundle), "latency", champion, [], "old")
    tried = [e.recipe for e in run(planner_for(bundle, knows=[None, recalled]), outcome, 30, 500)]
    heir = replace(champion, recovery=(Round(0.6, 0),), inherited="old")
    assert tried[2:4] == [heir.first_stage(), heir]
    assert (champion in tried) == (kept < 1)


def test_the_original_is_not_tuned_while_the_opening_waits_for_the_champions_export(bundle):
    champion = replace(ORT, quantization="dynamic", options=("per-tensor",))
    recalled = memory.recall(allowed_for(bundle), "latency", champion, [])
    planner = planner_for(bundle, knows=[None, recalled])
    run(planner, result, 1)
    running = [planner.propose([], 500).recipe]
    assert running == [champion]
    while proposal := planner.propose(running, 500):
        assert proposal.reason.startswith("expected at")
        planner.observe(result(proposal.recipe))


def test_the_last_champions_cut_has_the_machine_to_itself(bundle):
    champion = replace(ORT, quantization="dynamic", pruning=0.6)
    recalled = memory.recall(allowed_for(bundle), "latency", champion, [])
    planner = planner_for(bundle, knows=[None, recalled])
    assert run(planner, result, 2)[1].recipe == champion.uncut()
    assert planner.propose([], 500).recipe == champion
    assert planner.propose([champion], 500) is None
    planner.observe(result(champion))
    assert planner.propose([ORT], 500)


def test_the_last_round_of_recovery_leaves_time_to_build_and_score_it(bundle):
    def outcome(recipe):
        steps_s = {"cuts.survey": 50, "onnxruntime.export": 20, "openvino.convert": 20}
        return replace(result(recipe), steps_s=steps_s, scoring_s=10, scored_rows=99)

    slow = bundle.copied_to(bundle.folder)
    vars(slow)["facts"] = replace(bundle.facts, row_s=0.04)
    tried = [each.recipe for each in run(planner_for(slow), outcome, 80, seconds=400)]
    assert 200 < next(each.recovery_s for each in tried if each.recovery) < 400 - 50 - 20 - 30


def test_only_similar_models_seed_a_search(bundle):
    kind, size = memory.kind_of(bundle.facts, "latency"), bundle.facts.weights_mb
    earlier = [
        memory.Precedent("larger", kind, 50 * size, replace(ORT, quantization="static")),
        memory.Precedent("other", "detectors", size, replace(ORT, quantization="dynamic")),
        memory.Precedent("gone", kind, size, Recipe("tvm")),
        memory.Precedent("alike", kind, 2 * size, replace(ORT, quantization="int4", pruning=0.3)),
    ]
    [(recipe, reason)] = memory.recall(allowed_for(bundle), "latency", None, earlier)
    assert (recipe, "alike" in reason) == (replace(ORT, quantization="int4"), True)


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ("runtime=onnxruntime", str(ORT)),
        (
            "runtime=openvino fusion=true pruning=0.3 threads=1",
            "openvino fp32 pruned-30% threads-1",
        ),
        ("runtime=onnxruntime options=parts,extended", "fused extended parts"),
        ("runtime=tvm", "`runtime` can be"),
        ("runtime=torch quantization=static", "torch has no static"),
        ("runtime=torch pruning=0.123", "not 0.123"),
        ("runtime=torch threads=3", "can be 1, 2 here"),
        ("runtime=torch options=compiled", "no option compiled"),
        ("runtime=torch options=parts", "torch has no parts"),
    ],
)
def test_a_wish_gives_a_recipe_of_the_space_or_the_reason(bundle, settings, found):
    assert found in str(allowed_for(bundle).recipe(parse_wish(settings.split())))


@hypothesis.given(
    some.lists(some.from_regex(r"(runtime|threads|options|pruning|x)=?.{0,5}"), max_size=3)
)
def test_any_settings_give_a_wish_or_one_message(settings):
    try:
        assert isinstance(parse_wish(settings), Wish)
    except InputError as error:
        assert str(error).startswith(("The recipe", "Give each setting"))


def test_a_step_that_fails_on_the_whole_model_is_not_tried_on_its_cuts(bundle):
    def outcome(recipe):
        if recipe.runtime != "openvino":
            return result(recipe)
        step = Builder(bundle, HARDWARE).folders(recipe)[0].name
        return Result(recipe, failure=Failure("error", "cannot convert", step))

    both = [
        e for e in allowed_for(bundle).recipes if e == Recipe(threads=2) or e.runtime == "openvino"
    ]
    ladders = replace(allowed_for(bundle).ladders, recovery=False, options=())
    tried = run(planner_for(bundle, recipes=both, ladders=ladders), outcome, 200)
    assert sum(each.recipe.runtime == "openvino" for each in tried) == 1
