"""Plans and planners on made-up hardware."""

from dataclasses import replace

from autotune.agent.planner import Planner
from autotune.backends.builder import Builder
from autotune.config import Config
from autotune.host.hardware import Hardware
from autotune.tuning.sampler import Sampler
from autotune.tuning.space import load_space, plan_recipes
from tests.figures import goal

HARDWARE = Hardware("test", ["avx2", "avx512_bf16", "avx512_vnni"], [0, 1], 8000)


def plan(bundle, hardware=HARDWARE, space="default", **settings):
    config = Config(model="m", data="d", name="n", **settings)
    return plan_recipes(load_space(space), config, hardware, bundle.facts)


def allowed_for(bundle, hardware=HARDWARE, objective="latency", **narrowed):
    planned = plan(bundle, hardware, objective=objective)
    return replace(planned.allowed(hardware, bundle.facts), **narrowed)


def planner_for(bundle, hardware=HARDWARE, objective="latency", knows=(), **narrowed):
    allowed = allowed_for(bundle, hardware, objective, **narrowed)
    sample = Sampler([*allowed.recipes, allowed.original], goal()).ranked
    return Planner(allowed, goal(), Builder(bundle, hardware), sample, *knows)
