"""Races the GPU recipes against torch.compile, through trial.py: no Ray, Optuna or MLflow."""

import argparse
import contextlib
import csv
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.backends import adapt
from autotune.backends.builder import Builder
from autotune.bench import Bench
from autotune.config import Config, load_config
from autotune.host.hardware import Hardware, detect_hardware
from autotune.host.sandbox import Confines, Sandbox, SandboxError
from autotune.measure.server import Server
from autotune.measure.timing import Stint
from autotune.measure.turns import take_turns
from autotune.recipe import Recipe
from autotune.runtime.feeds import feeder
from autotune.tuning.loader import Loader
from autotune.workload.bundle import Bundle
from autotune.workload.metrics import drift

PREPARED_FOR_S = 300
RECIPES = [
    Recipe(),
    Recipe(precision="fp16"),
    Recipe(precision="fp16", launch="pinned"),
    Recipe(launch="graphs"),
    Recipe(precision="tf32", launch="graphs"),
    Recipe(precision="fp16", launch="graphs"),
    Recipe(precision="fp16", launch="autotuned"),
    Recipe(precision="fp16", launch="graphs", options=("two-of-four",)),
    Recipe("onnxruntime", precision="fp16", fusion=True),
    Recipe("onnxruntime", precision="fp16", fusion=True, options=("tensorrt",)),
    Recipe("inductor", precision="fp16", launch="graphs"),
    Recipe("inductor", precision="fp16", launch="autotuned"),
    Recipe("inductor", "fp8", precision="bf16", launch="graphs"),
]
PEER = "torch.compile, fp16, reduce-overhead"
STAND_INS, STAND_IN_IMAGES = ("distilbert", "resnet50", "vit"), 600


def resnet50() -> Any:
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("resnet50")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None  # the one batch below sets its statistics
            if name.endswith("bn3"):  # starts at zero, and a GPU multiplies zeros faster
                torch.nn.init.constant_(layer.weight, 0.2)
    with torch.no_grad():
        model(torch.randn(8, 3, 224, 224))
    return model


def vit() -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))


def stand_in(name: str, texts: Path | None, folder: Path) -> Path:
    """A config for a real architecture with random weights, which needs no model hub."""
    import numpy as np
    import torch

    if name == "distilbert":
        assert texts is not None
        _save_distilbert(texts, folder)
        model, data = "hf:distilbert", "texts.csv"
    else:
        model, data = "stand_in.py:model", "images.npz"
        generator = np.random.default_rng(0)
        images = generator.standard_normal((STAND_IN_IMAGES, 3, 224, 224), np.float32)
        arrays: dict[str, Any] = {"pixel_values" if name == "vit" else "x": images}
        np.savez(folder / data, **arrays)
        torch.save({"resnet50": resnet50, "vit": vit}[name](), folder / "model.pt")
        (folder / "stand_in.py").write_text(
            "import torch\n"
            f"def model(): return torch.load({str(folder / 'model.pt')!r}, weights_only=False)\n"
        )
    file = folder / "autotune.yaml"
    file.write_text(f"name: {name}\nmodel: {model}\ndata: {data}\n")
    return file


def _save_distilbert(texts: Path, folder: Path) -> None:
    import pandas as pd
    import torch
    import transformers

    lines = pd.read_csv(texts, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False).iloc[:, 0]
    lines.to_frame("text").to_csv(folder / "texts.csv", index=False)
    config = transformers.DistilBertConfig()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += list(lines.str.lower().str.findall(r"\w+|\S").explode().value_counts().index)
    vocabulary = {word: at for at, word in enumerate(words[: config.vocab_size])}
    torch.manual_seed(0)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder / "distilbert")
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder / "distilbert")


class Peer:
    """What a user writes by hand, on the same batches."""

    def __init__(self, bundle: Bundle, batch_size: int) -> None:
        import torch

        from autotune.runtime.torch_engine import load_module

        module = load_module(bundle.original).half().to("cuda", memory_format=torch.channels_last)
        self._compiled = torch.compile(module, mode="reduce-overhead")
        self._feeder, self._batch_size = feeder(bundle.interface, bundle.original), batch_size

    def predict(self, rows: Any) -> Any:
        import numpy as np
        import torch

        batches, pieces = self._feeder.batches(rows, self._batch_size), []
        with torch.inference_mode():
            for _, feed in batches:
                inputs = [torch.from_numpy(array).cuda() for array in feed]
                inputs = [each.half() if each.is_floating_point() else each for each in inputs]
                pieces.append(self._compiled(*inputs)[0].float().cpu().numpy())
        outputs = np.concatenate(pieces)
        if isinstance(rows, list):  # texts were sorted by length
            outputs = outputs[np.argsort(np.concatenate([place for place, _ in batches]))]
        return outputs


def race(config: Config, hardware: Hardware, work: Path, arguments: argparse.Namespace) -> None:
    assert hardware.gpu is not None
    confines = Confines(hardware.cores, gpu=hardware.gpu.uuid, log=arguments.log)
    with Sandbox(confines) as sandbox:
        sandbox.host(Loader, config, None, "cuda", work / "cache", PREPARED_FOR_S)
        bundle = Bundle(sandbox.ask(Loader.folder))
    for rows in arguments.rows:
        bench = Bench(Builder(bundle, hardware), confines, rows, tuned_batches=True)
        size = min(rows, arguments.batch_size)
        streams = min(-(-rows // size), 4)
        sized = partial(replace, batch_size=size, threads=len(hardware.cores), streams=streams)
        recipes = [adapt(sized(each), hardware, bundle.facts) for each in RECIPES]
        entrants: dict[str, Any] = {_name(e): (e, None) for e in recipes if isinstance(e, Recipe)}
        entrants[PEER] = (recipes[0], partial(Peer, bundle, size))
        print(f"\n## {config.name}: {rows} rows a call, in batches of {size}\n", flush=True)
        _report(bench, entrants, arguments.seconds)


def _report(bench: Bench, entrants: dict[str, Any], seconds: float) -> None:
    rows = bench.builder.bundle.search
    calls = math.ceil(len(rows) / bench.rows_per_call(Recipe()))
    with contextlib.ExitStack() as stack:

        def start(name: str) -> tuple[Sandbox, float] | None:
            try:
                recipe, load = entrants[name]
                bench.build(recipe)
                server = stack.enter_context(Sandbox(bench.confines))
                load = load or bench.loader(recipe)
                server.host(Server, load, rows, bench.rows_per_call(recipe))
                for _ in range(3):  # until torch.compile has recorded a graph for every shape
                    outputs = server.ask(Server.outputs, rows)
                    server.ask(Server.time, Stint(0, calls, max_seconds=math.inf))
                [(first, reference), *_] = rows.truth().reference.items()
                found = outputs.get(first, next(iter(outputs.values())))
                return server, drift({first: found}, {first: reference})
            except SandboxError as error:
                print(f"{name} failed: {error}\n", flush=True)
                return None

        with ThreadPoolExecutor(len(entrants)) as threads:
            started = dict(zip(entrants, threads.map(start, entrants), strict=True))
        ready = {name: each for name, each in started.items() if each}
        turns = take_turns([server for server, _ in ready.values()], Stint(seconds))
    print("| Model | ms a row | Drift | GPU MB |\n|---|---|---|---|")
    for (name, (_, error)), each in zip(ready.items(), turns, strict=True):
        ms, gpu_mb = each.measurement.timing.ms_per_row, each.measurement.gpu_memory_mb
        print(f"| {name} | {ms:.4g} | {error:.4f} | {gpu_mb:.0f} |", flush=True)


def _name(recipe: Recipe) -> str:
    return f"{recipe.runtime} {recipe.arithmetic} {recipe.launch}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help=f"autotune.yaml files, or any of {STAND_INS}")
    parser.add_argument("--texts", type=Path, help="a TSV file whose first column distilbert reads")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 256], help="of a timed call")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=1, help="for which each model is timed")
    parser.add_argument("--log", type=Path, default=Confines().log)
    arguments = parser.parse_args()
    if "distilbert" in arguments.configs and not arguments.texts:
        parser.error("distilbert needs --texts")
    hardware = detect_hardware("cuda")
    print(hardware.describe())
    for name in arguments.configs:
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            file = stand_in(name, arguments.texts, work) if name in STAND_INS else Path(name)
            race(load_config(file, {}), hardware, work, arguments)


if __name__ == "__main__":
    from benchmarks import gpu  # sandboxes find functions by their module's name

    gpu.main()
