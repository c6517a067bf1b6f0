"""Export takes one side of each branch on a size, and other runtimes then drop the condition.

Imported only inside build steps.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

MOST_ROWS, MOST_SIDE, MOST_BYTES = 1025, 4098, 200_000_000
SMALLER, LARGER = 2, 4  # times the example's side, for an axis with no known limit


def require_any_size(
    program: Any, module: torch.nn.Module, example: Sequence[torch.Tensor], longest: int | None
) -> None:
    """Runs the graph beside the module at the nearest sizes that it was not made for."""
    names = program.graph_signature.user_inputs
    fakes = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    axes: dict[Any, list[tuple[int, int]]] = {}
    for position, fake in enumerate(fakes):
        for axis, size in enumerate(fake.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_symbol:
                environment: Any = size.node.shape_env
                axes.setdefault(size.node.expr, []).append((position, axis))
    if not axes:
        return
    usual = {symbol: example[at].shape[axis] for symbol, [(at, axis), *_] in axes.items()}
    guards = [environment.replace(guard.expr) for guard in environment.guards]
    for symbol, places in axes.items():
        size, is_rows = usual[symbol], places[0][1] == 0
        most = MOST_ROWS if is_rows else longest
        sizes = range(2, most + 1) if most else range(max(2, size // SMALLER), LARGER * size + 1)
        for other in _unforeseen(guards, symbol, usual, sizes, open_ended=not most):
            inputs = _resized(example, places, other)
            if inputs is None or not _agree(program, module, inputs):
                what = f"{other} rows" if is_rows else f"a size of {other}"
                raise ValueError(
                    f"the model takes another path for {what}, which a graph would lose"
                )


def _unforeseen(
    guards: list[Any], symbol: Any, usual: dict[Any, int], sizes: range, open_ended: bool
) -> set[int]:
    """For each condition, the nearest size on either side that breaks it."""
    others = {each: sympy.Integer(size) for each, size in usual.items() if each != symbol}
    found = set()
    for guard in {each.xreplace(others) for each in guards if symbol in each.free_symbols}:
        if guard.free_symbols == {symbol}:
            named = {int(e) + step for e in guard.atoms(sympy.Integer) for step in (-1, 0, 1)}
            is_a_limit = symbol in guard.args and open_ended
            wider = range(2, MOST_SIDE) if is_a_limit else sizes
            tried = sorted({*(each for each in named if each in wider), *_spread(sizes)})
            breaking = [e for e in tried if not guard.xreplace({symbol: sympy.Integer(e)})]
            found |= {*[e for e in breaking if e < usual[symbol]][-1:]}
            found |= {*[e for e in breaking if e > usual[symbol]][:1]}
    return found


def _spread(sizes: range) -> Iterator[int]:
    yield from (sizes[0], sizes[-1])
    powers = (2**power + step for power in range(sizes[-1].bit_length()) for step in (0, 1))
    yield from filter(sizes.__contains__, powers)


def _resized(
    example: Sequence[torch.Tensor], places: list[tuple[int, int]], size: int
) -> list[torch.Tensor] | None:
    """None where it would be too large to run."""
    inputs = list(example)
    for position, axis in places:
        tensor = inputs[position]
        if tensor.nbytes / tensor.shape[axis] * size > MOST_BYTES:
            return None
        indices = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        inputs[position] = tensor.index_select(axis, indices)
    return inputs


@torch.no_grad()
def _agree(program: Any, module: torch.nn.Module, inputs: list[torch.Tensor]) -> bool:
    try:
        expected = module(*(each.clone() for each in inputs))
    except Exception:  # the original does not take this size
        return True
    graph = program.module(check_guards=False)
    graph.validate_inputs = False
    try:
        found = graph(*(each.clone() for each in inputs))
    except Exception:
        return False
    return all(
        ours.shape == theirs.shape
        and torch.allclose(ours, theirs, 0, 1e-3 * float(theirs.float().abs().max()))
        for ours, theirs in zip(found, expected, strict=True)
    )
