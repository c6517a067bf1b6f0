"""Module + recipe -> artifact folder.

Planning imports these files, so each imports its heavy libraries only inside its build steps.
"""

from autotune.backends.base import Backend
from autotune.backends.inductor import Inductor
from autotune.backends.onnxruntime import OnnxRuntime
from autotune.backends.openvino import OpenVino
from autotune.backends.pytorch import PyTorch

BACKENDS: dict[str, Backend] = {
    each.name: each for each in (PyTorch(), OnnxRuntime(), OpenVino(), Inductor())
}
