"""Which sizes of a step are lengths of sequences, and which values grow with their square."""

from collections.abc import Iterator
from functools import cache

from torch import fx

from ruda_compile.ir.batch import is_batch_symbol
from ruda_compile.ir.sizes import Size, evaluate, exact_quotient, product, symbol, symbols_in
from ruda_compile.ir.specs import TensorSpec, is_tensor, spec_of, tensor_specs
from ruda_compile.ir.step import Step
from ruda_compile.ops.collectives import ROUTING_SYMBOLS

_LONG = 2**20


class Lengths:
    def __init__(self, step: Step) -> None:
        given = {spec_of(own).numel for own in step.forward.inputs if is_tensor(own)}
        self.names = {name for size in given for name in symbols_in(size)}
        self.names -= {*step.batch_symbols, *step.layout.sizes(), *ROUTING_SYMBOLS}
        # What has an entry for each pixel of an image is no larger than the batch itself.
        self._limits = {
            doubled: 1.5 * max(2, *(self._growth(size, doubled) for size in given))
            for doubled in (frozenset(self.names), *(frozenset([name]) for name in self.names))
            if doubled
        }
        self._is_squared = cache(self._outgrows_the_batch)

    def are_in(self, size: Size) -> bool:
        return not self.names.isdisjoint(symbols_in(size))

    def is_squared(self, node: fx.Node) -> bool:
        """Whether one of its results has entries for pairs of positions, as attention's scores do."""
        return any(self._is_squared(spec.shape) for spec in tensor_specs(node.meta.get("spec")))

    def nominal(self, size: Size) -> int:
        """For one long sample."""
        return int(evaluate(size, lambda name: _LONG if name in self.names else 1))

    def _outgrows_the_batch(self, shape: tuple[Size, ...]) -> bool:
        return any(self._growth(product(shape), doubled) > limit for doubled, limit in self._limits.items())

    def _growth(self, size: Size, doubled: frozenset[str]) -> float:
        def at(factor: int) -> float:
            lengths = {name: _LONG * (factor if name in doubled else 1) for name in self.names}
            return float(evaluate(size, lambda name: lengths.get(name, 1)))

        return at(2) / max(at(1), 1)


def factored(spec: TensorSpec) -> Iterator[tuple[int, Size, Size]]:
    """Each dimension as its samples, or 1, times the rest."""
    for dim, size in enumerate(spec.shape):
        outer = next((symbol(name) for name in sorted(symbols_in(size)) if is_batch_symbol(name)), 1)
        if (inner := exact_quotient(size, outer)) is not None:
            yield dim, outer, inner
