"""Module -> ONNX graph, from an earlier graph where one fits. Imported only inside build steps."""

from pathlib import Path

import onnx_ir as ir
import torch
from torch import nn

from autotune.backends import modules, onnx_graph, onnx_refit, onnx_tokens
from autotune.backends.base import Build
from autotune.errors import only_saves_time
from autotune.runtime.manifest import Settings
from autotune.runtime.onnxruntime_engine import MODEL_FILE, Engine
from autotune.storage import new_folder

OPSET_WITH_ATTENTION = 23
REFIT_ERROR = 1e-4  # of an output's largest value


def write_graph(build: Build) -> None:
    module = modules.load_module(build.source)
    earlier = next((e for e in (build.unpruned, build.outline) if e and e.exists()), None)
    if earlier:
        with only_saves_time():
            _refit(build, module, earlier)
            return
    onnx_graph.save(model := _export(build, module), build.target)
    if build.outline and not build.unpruned:
        with only_saves_time():
            if onnx_refit.hollow(model, module):
                with new_folder(build.outline) as folder:
                    onnx_graph.save(model, folder)


def _export(build: Build, module: nn.Module) -> ir.Model:
    program = modules.export(build, module)
    attends = any("scaled_dot_product" in str(node.target) for node in program.graph.nodes)
    exported = torch.onnx.export(
        program,
        input_names=[f"input_{at}" for at in range(len(build.bundle.interface.inputs))],
        opset_version=OPSET_WITH_ATTENTION if attends else None,
        verbose=False,
    )
    assert exported is not None
    onnx_graph.tidy_attention(exported.model)
    onnx_tokens.drop_unread_tokens(exported.model)
    return exported.model


def _refit(build: Build, module: nn.Module, earlier: Path) -> None:
    onnx_refit.refit(model := ir.load(earlier / MODEL_FILE), module)
    if build.unpruned:
        onnx_refit.follow_widths(model)
    onnx_graph.save(model, build.target)
    found = Engine(build.target, Settings(), build.bundle.interface)(build.bundle.example_feed())
    with torch.no_grad():
        expected = module(*modules.example(build))
    for ours, theirs in zip(map(torch.tensor, found), expected, strict=True):
        tolerance = REFIT_ERROR * float(theirs.float().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
