"""Config -> the model and its rows, inspected. Runs in a sandbox, since it runs the user's code."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.config import Config
from autotune.errors import InputError
from autotune.runtime.cpu import usable_cores
from autotune.runtime.manifest import Interface, Settings
from autotune.workload import eager, usercode
from autotune.workload.adapters import Flat
from autotune.workload.bundle import Bundle
from autotune.workload.corpus import Corpus
from autotune.workload.fingerprint import function_fingerprint, model_fingerprint
from autotune.workload.inspection import inspect_model
from autotune.workload.metrics import Outputs
from autotune.workload.models import load_model
from autotune.workload.models.source import Source
from autotune.workload.task import check_metric_name

SAMPLED_ROWS = 32


@dataclass(frozen=True)
class Loaded:
    source: Source
    corpus: Corpus
    module: Flat
    interface: Interface
    sample: Outputs  # of the first rows
    functions: dict[str, str]
    fingerprint: str
    additions: list[object]  # whatever else decides what is served

    def save_original(self, bundle: Bundle) -> None:
        bundle.original.mkdir()
        self.interface.save(bundle.original)
        eager.save_tokenizer(self.source, bundle.original)
        eager.save_functions(self.functions, bundle.original)
        eager.save_original(self.module, self.source, bundle.original)

    def settings(self, device: str) -> Settings:
        """Of the original."""
        is_onnx = self.source.form == "onnx"
        runtime = "onnxruntime" if is_onnx else "torch"
        rows = 2 if self.source.detector else 16  # whose images are large
        return Settings(
            runtime, device, fusion=is_onnx, threads=usable_cores(), max_batch_size=rows
        )

    def save_sample(self, bundle: Bundle) -> None:
        """All that a profile needs."""
        self.save_original(bundle)
        rows = np.random.default_rng(0).permutation(len(self.corpus))[:SAMPLED_ROWS]
        bundle.calibration.save_inputs(self.corpus.take(rows))


def load(config: Config, downloaded: Path | None = None) -> Loaded:
    check_metric_name(config.metric)
    source = load_model(config.model, downloaded)
    fingerprint = model_fingerprint(source)
    named = {"preprocess": config.preprocess, "postprocess": config.postprocess}
    functions = {name: reference for name, reference in named.items() if reference}
    additions: list[object] = [(n, function_fingerprint(each)) for n, each in functions.items()]
    if source.detector:
        if config.preprocess:
            raise InputError("An `hf:` detector prepares its own images. Remove `preprocess`.")
        source.detector["threshold"] = config.threshold or source.detector["threshold"]
        additions.append(source.detector)
    if config.preprocess:
        source.preprocess = usercode.load_function(config.preprocess)
    corpus = Corpus(config, source)
    corpus.check_files_agree()
    with tempfile.TemporaryDirectory() as scratch:
        eager.save_tokenizer(source, Path(scratch))
        eager.save_functions(functions, Path(scratch))
        module, interface, sample = inspect_model(source, corpus, Path(scratch))
    return Loaded(source, corpus, module, interface, sample, functions, fingerprint, additions)
