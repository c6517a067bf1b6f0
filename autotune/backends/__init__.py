"""Module + recipe -> artifact folder.

Planning imports these files, so each imports its heavy libraries only inside its build steps.
"""

from autotune.backends.base import Backend
from autotune.backends.inductor import Inductor
from autotune.backends.onnxruntime import OnnxRuntime
from autotune.backends.openvino import OpenVino
from autotune.backends.pytorch import PyTorch
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.workload.bundle import Facts

BACKENDS: dict[str, Backend] = {
    each.name: each for each in (PyTorch(), OnnxRuntime(), OpenVino(), Inductor())
}


def adapt(recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | str:
    """The recipe without the settings that its runtime ignores, or why it cannot run."""
    backend = BACKENDS[recipe.runtime]
    if foreign := [each for each in recipe.options if each not in backend.options]:
        return f"{recipe.runtime} has no {foreign[0]}"
    if recipe.quantization not in backend.quantizations:
        return f"{recipe.runtime} has no {recipe.quantization}"
    if not hardware.gpu and (recipe.precision == "tf32" or recipe.quantization == "fp8"):
        return "needs a GPU"
    if facts.form == "onnx" and recipe.runtime in ("torch", "inductor"):
        return "needs a PyTorch model, not an .onnx graph"
    by_layer = recipe.is_cut or recipe.spared or recipe.sparsity or "parts" in recipe.options
    if by_layer and facts.form != "module":
        return f"needs modules, which a .{facts.form} graph lacks"
    if recipe.quantization in ("dynamic", "smoothed", "int4", "fp8") and not facts.linear_share:
        return "needs linear layers"
    if "parts" in recipe.options and (hardware.gpu or recipe.spared):
        return "runs on the CPU, and spares no layers"
    return backend.adapt(recipe, hardware, facts)
