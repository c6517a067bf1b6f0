"""What release 0.1.0 stored still opens, under the same names."""

import json
from dataclasses import replace
from pathlib import Path

import optuna

from autotune.backends.builder import Builder
from autotune.host.hardware import detect_hardware
from autotune.recipe import Recipe, Round
from autotune.tuning.sampler import OBJECTIVES
from autotune.tuning.study import Study
from autotune.workload.bundle import FACTS_FILE, Bundle
from tests.figures import goal, result

RESULTS = Path(__file__).with_name("stored") / "results-format-1.jsonl"


def test_a_study_opens_whole_and_takes_more_trials(tmp_path):
    stored = list(map(json.loads, RESULTS.read_text().splitlines()))
    database, directions = tmp_path / "studies.db", list(OBJECTIVES.values())
    old = optuna.create_study(
        storage=f"sqlite:///{database}", study_name="s", directions=directions
    )
    for each in stored:
        attributes = {"result": each, "reason": "stored"}
        old.add_trial(optuna.trial.create_trial(values=[1, 1, 1], user_attrs=attributes))
    old.set_user_attr("running", [stored[1]["recipe"] | {"threads": 1}])
    recipes = [
        Recipe(threads=2),
        Recipe("openvino", "static", precision="bf16", fusion=None, threads=2),
    ]
    recipes.append(Recipe("openvino", "static", fusion=None, threads=2))
    study = Study(database, "s", recipes, goal())
    original, cascade, recovered = (entry.result for entry in study.entries)
    assert original.measurement.timing.mean_ms == stored[0]["measurement"]["timing"]["mean_ms"]
    assert str(cascade.recipe) == "openvino int8-static cascade-8% (to bf16) threads-2"
    assert study.interrupted == [replace(cascade.recipe, threads=1)]
    assert recovered.recipe.recovery == (Round(0, 799, 8),)
    assert study.record(result(next(study.sampler.ranked([original, cascade]))), "new").number == 3


def test_a_recipe_keeps_the_spelling_that_names_its_study():
    assert repr(Recipe()) == (
        "Recipe(runtime='torch', quantization='none', pruning=0.0, precision='fp32', fusion=False, "
        "batch_size=1, threads=1, streams=None, downsampling=0.0, recovery=(), escalation=0.0, "
        "fallback=None)"
    )
    assert len({repr(e) for e in (Recipe(), Recipe(launch="graphs"), Recipe(tempered=True))}) == 3


def test_a_legacy_is_found_under_its_released_name(bundle, tmp_path):
    facts = json.loads((bundle.folder / FACTS_FILE).read_text())
    facts |= {"training_key": "", "unheld_keys": ["a", "b"], "rows": {"search": 600}}
    (folder := tmp_path / "cache/workload").mkdir(parents=True)
    (folder / FACTS_FILE).write_text(json.dumps(facts))
    (legacy := tmp_path / "recovered/legacy-1-eca9e93483bbf2b5baf2").mkdir(parents=True)
    recipe = Recipe(pruning=0.6, recovery=(Round(0.6, 90),))
    assert Builder(Bundle(folder), detect_hardware()).inheritance(recipe, "source") == legacy
