"""Gives traced code the values of tensors that follow from the batch, fixed buffers and constants.

Each read adds to the host graph, which later batches run: a whole number becomes a size symbol, and any other
value a guard. What is reduced over samples is a fact of the whole step; see `ir.facts`.
"""

from __future__ import annotations

import operator
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.analysis.sample_dependence import counts_samples, sample_scopes
from ruda_compile.analysis.sample_order import check_order_in
from ruda_compile.errors import CaptureError, SamplesMixError, UnsupportedError
from ruda_compile.ir.batch import COUNTED, DOCUMENT_STARTS, is_batch_symbol
from ruda_compile.ir.facts import Facts
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_node, ancestors, in_order, symbols_of
from ruda_compile.ir.sizes import Expr, Size, from_terms, symbol, symbols_in, terms_of
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Guard, input_of
from ruda_compile.tracing.host_graph import HostGraph, Reading, on_host
from ruda_compile.tracing.shapes import SymbolicSizes
from ruda_compile.tracing.source import in_assertion, is_library_line, model_line, model_lines

aten = torch.ops.aten

_REDUCTIONS = {
    aten.sum: "sum",
    **dict.fromkeys((aten.max, aten.amax, aten.any), "max"),
    **dict.fromkeys((aten.min, aten.amin, aten.all), "min"),
}
_LARGEST_FACT = 64
_WHOLE = (torch.int32, torch.int64)
_ARITHMETIC = {aten.add: operator.add, aten.sub: operator.sub, aten.mul: operator.mul}
_TOTAL = "step total"


class Surroundings(Protocol):
    """What the reader needs of the trace; see `capture.session`."""

    def node_of(self, tensor: Tensor) -> fx.Node: ...

    def given_for(self, placeholder: fx.Node) -> fx.Node | Tensor | None:
        """The caller's node for a block's input, the host's for one that it feeds, or a fixed value."""

    def plainly(self, op: Any, *args: Any) -> Any:
        """Records an operator as it is."""

    def fed(self, name: str, spec: TensorSpec, made_by: fx.Node) -> Tensor: ...


@dataclass(frozen=True)
class Given:
    """The real values behind a trace. Without `facts` the batch stands alone, as in inference.

    `media` are the batch's entries that hold images or sounds, of which a sample may have any number.
    """

    batch: Mapping[str, Any]
    buffers: Mapping[str, Tensor]
    facts: Facts | None = None
    media: frozenset[str] = frozenset()
    is_stand_in: bool = False


@dataclass(frozen=True)
class Style:
    """How counts are traced: as `constants`, or as `even` shares of the samples, if a symbol will not do.

    A count's hint is `scale` times its value; by default it grows as the hint of its samples does. A
    batch that is traced `alone` is taken for the whole step.
    """

    constants: bool = False
    even: bool = False
    alone: bool = False
    scale: int | None = None


class _NoFactError(Exception):
    pass


class ValueReader:
    def __init__(
        self, sizes: SymbolicSizes, trace: Surroundings, given: Given, host: HostGraph, style: Style
    ) -> None:
        self.sizes, self.given, self.host, self.style, self.trace = sizes, given, host, style, trace
        self.reading = host.start(given.batch, given.buffers, {} if given.facts is None else given.facts)
        # Why the step cannot be split, and the symbols whose use would be such a reason.
        self.unsplit: str | None = None
        self.own_symbols: dict[str, str] = {}
        # Whether the library's code tells the images apart by their sizes, which no analysis can follow.
        self.is_ragged = False
        self.symbols: list[str] = []
        self.copies: dict[fx.Node, fx.Node] = {}
        self._seen: dict[Any, Any] = {}
        self._places: Counter[str] = Counter()
        self._checking, sizes.step_branch = False, self._branch
        # Takes over a random branch, and says whether it has; see `hf.layer_drop`.
        self.takes_draw: Callable[[fx.Node], bool] = lambda _: False

    @contextmanager
    def checking(self) -> Iterator[None]:
        """What is read only to raise an error needs no other rank."""
        before, self._checking = self._checking, True
        try:
            yield
        finally:
            self._checking = before

    @property
    def samples(self) -> frozenset[str]:
        return frozenset(filter(is_batch_symbol, self.sizes.actual))

    def has_samples(self, node: fx.Node) -> bool:
        return bool(self.samples & symbols_of(node.meta["spec"]))

    def local(self, tensor: Tensor) -> fx.Node | None:
        """The host's node for a tensor of this micro-batch. None if only the device can know its value."""
        return self.copy_of(self.trace.node_of(tensor))

    def node(self, tensor: Tensor) -> fx.Node | None:
        """`local`, with the value that one process would have for the whole step."""
        return None if (own := self.local(tensor)) is None else self._settled(own)

    def _settled(self, own: fx.Node) -> fx.Node:
        if self._stays_local(own):
            return own
        try:
            if not self.has_samples(own):
                return self._of_step(own, self.place(), {})
            self._require_apart(own)
        except _NoFactError:
            self.cannot_split("reads a value that is no sum, largest or smallest over the samples")
        return own

    def number(self, tensor: Tensor) -> Any:
        """What `item` gives, or NotImplemented."""
        if (own := self.local(tensor)) is None:
            return NotImplemented
        is_size = tensor.dtype in _WHOLE and not self.style.constants
        if tensor.dtype in _WHOLE and (size := _as_size(own)) is not None:
            return self.sizes.symint(size)
        if is_size and (counted := self._counted(own)) is not None:
            return self.sizes.symint(self.count(own, self._settled(counted)))
        node = self.node(tensor)
        assert node is not None
        if is_size and self._varies(node) and self.scalar(node) >= 2:
            return self.sizes.symint(self._symbol("number", node, self.scalar(node), 2))
        return self.fixed_scalar(node)

    def drawn(self, chance: float) -> fx.Node:
        """Whether something of that chance happens in this step."""
        if self.given.facts is None:
            raise UnsupportedError(
                f"The model branches on a random draw at {model_line()}, as LayerDrop does. For inference, "
                "put it in eval mode."
            )
        return self.add(operator.lt, (self.add(Reading.draw, (self.place(),)), chance))

    def values(self, tensor: Tensor) -> Tensor | None:
        """All of them, as for `tolist`. The plan then holds for these alone."""
        if (node := self.node(tensor)) is None:
            return None
        if self.has_samples(node) and not self._stays_local(node) and not self._trusts():
            self.cannot_split("reads each sample's values into Python")
        return self.fixed(node)

    def fixed(self, node: fx.Node) -> Any:
        with on_host():
            value = own.clone() if isinstance(own := self.value(node), Tensor) else own
        self.add(Reading.expect, (node, value))
        return value

    def fixed_scalar(self, node: fx.Node) -> Any:
        self.fixed(node)
        return self.scalar(node)

    def scalar(self, node: fx.Node) -> Any:
        with on_host():
            return own.item() if isinstance(own := self.value(node), Tensor) else own

    def value(self, node: fx.Node) -> Any:
        return self.reading.values[node]

    def count(self, number: fx.Node, among: fx.Node) -> Size:
        """The size for a `number` of entries that are chosen `among` those of a tensor."""
        value, names = self.scalar(number), sorted(self.samples & symbols_of(among.meta["spec"]))
        if not names and (self.style.constants or value < 2 or not self._varies(among)):
            return self.fixed_scalar(number)
        if not names:
            return self._symbol("number", number, value, 2)
        scaled = value * self.sizes.hints[names[0]] // max(self.sizes.actual[names[0]], 1)
        return self._symbol(COUNTED, number, value * self.style.scale if self.style.scale else scaled, 0)

    def own_size(self, number: fx.Node, why: str | None = None) -> Size:
        """A size that does not add up over ranks. Given `why`, the step cannot be split if it is used."""
        size = self._symbol("number", number, self.scalar(number) * (self.style.scale or 1), 0)
        if why and self.given.facts is not None:
            self.own_symbols[str(size)] = f"the model {why} at {model_line()}"
        return size

    def feed(self, node: fx.Node, shape: Sequence[Size], **marks: Any) -> Tensor:
        """A tensor that the host computes, as an input of the graph. `marks` go into its nodes' `meta`."""
        spec = TensorSpec(tuple(shape), self.value(node).dtype)
        name = self._seen.setdefault((node, spec), f"host value {len(self.reading.inputs)}")
        fed = self.add(Reading.feed, (name, node, list(shape)), spec)
        fed.meta.update(marks)
        return self.trace.fed(name, spec, fed)

    def add(
        self, target: Callable[..., Any], args: tuple[Any, ...], spec: Any = None, kwargs: Any = None
    ) -> fx.Node:
        """A call in the host graph, which is run at once. Equal calls are one node."""
        key = target, repr(fx.node.map_aggregate((args, kwargs or {}), _identity))
        if key not in self._seen:
            node = add_node(self.host.function.graph, target, args, spec, kwargs=kwargs)
            self._seen[key] = self._run(node)
        found: fx.Node = self._seen[key]
        return found

    def fact(self, how: str, part: Any, place: str | None = None) -> fx.Node:
        spec = part.meta["spec"] if isinstance(part, fx.Node) else None
        return self.add(Reading.of_step, (place or self.place(), how, part), spec)

    def place(self) -> str:
        """Names the present read alike on all ranks, whatever else each has traced."""
        lines = [line.rpartition("/")[2] for line in model_lines()]
        place = f"{lines[0] if lines else ''} {zlib.crc32(' '.join(lines).encode()):x}"
        self._places[place] += 1
        return f"{place} {self._places[place]}"

    def cannot_split(self, what: str) -> None:
        if self.given.facts is not None and not self._trusts():
            self.unsplit = self.unsplit or f"the model {what} at {model_line()}"

    def _trusts(self) -> bool:
        """transformers finds each sample's images in Python; `capture.splitting` checks where they go."""
        trusts = bool(self.given.media) and is_library_line(model_line())
        self.is_ragged |= trusts
        return trusts

    def _stays_local(self, node: fx.Node) -> bool:
        if self._checking or in_assertion() or self.given.facts is None:
            return True
        keys = {feed.key for feed in map(input_of, ancestors(node)) if feed and feed.kind == "batch"}
        if keys and DOCUMENT_STARTS in self.given.batch:
            raise CaptureError(f"The model reads values at {model_line()}, across packed documents.")
        if self.style.alone:
            return True
        return bool(keys & self.given.media) and not self.has_samples(node) and self._trusts()

    def _varies(self, node: fx.Node) -> bool:
        return any(own.op == "placeholder" or symbols_of(own.args) for own in ancestors(node))

    def _counted(self, node: fx.Node) -> fx.Node | None:
        """The mask, if `node` is the number of its true entries in all samples."""
        if _kind(node) is not aten.sum or not self.has_samples(source := arguments(node)[0]):
            return None
        while _kind(source) is aten._to_copy:
            source = arguments(source)[0]
        return source if spec_of(source).dtype == torch.bool else None

    def _symbol(self, stem: str, number: fx.Node, hint: int, least: int) -> Expr:
        if (stem, number) not in self._seen:
            self._seen[stem, number] = name = f"{stem}_{len(self.symbols) + 1}"
            self.symbols.append(name)
            self.add(Reading.bind, (name, number, least))
            self.sizes.add_symbol(name, self.reading.sizes[name], max(hint, 2), may_be_zero=not least)
        return symbol(self._seen[stem, number])

    def _run(self, node: fx.Node) -> fx.Node:
        self.host.lines[node] = model_line()
        with on_host():
            self.reading.evaluate(node)
        return node

    def copy_of(self, last: fx.Node) -> fx.Node | None:
        if last.graph is self.host.function.graph:
            return last
        nodes = ancestors(last, stop=self.copies.__contains__) - self.copies.keys()
        if any(isinstance(node.target, Function) or node.target is ops.draw_seed for node in nodes):
            return None
        ordered = in_order(last.graph, nodes) if nodes else []
        if any(feed and feed.kind == "parameter" for feed in map(input_of, ordered)):
            return None
        for node in ordered:
            if node.op == "placeholder":
                copy = self._input(node)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self.copies.__getitem__)
                copy = self.add(node.target, args, node.meta["spec"], kwargs)  # type: ignore[arg-type]
                copy.meta.update(node.meta)
            if copy is None:
                return None
            self.copies[node] = copy
        return self.copies[last]

    def _input(self, node: fx.Node) -> fx.Node | None:
        feed = input_of(node)
        if feed is not None and feed.kind in ("batch", "buffer"):
            if feed.kind == "buffer" and self.given.buffers[feed.key].is_meta:
                return None
            return self._run(add_input(self.host.function.graph, node.name, node.meta["spec"], feed))
        with on_host():
            given = self.trace.given_for(node)
        if isinstance(given, Tensor):
            return self.add(ops.constant, (ops.Constant(given),), node.meta["spec"])
        return given and self.copy_of(given)

    def _require_apart(self, node: fx.Node) -> None:
        """No later analysis sees how the host came by a value."""
        try:
            sample_scopes(node.graph, node, self.samples)
            check_order_in(self.host.function, [node], self.samples, self.sizes.hints)
        except SamplesMixError as error:
            raise _NoFactError from error

    def _of_step(self, node: fx.Node, place: str, done: dict[Any, fx.Node]) -> fx.Node:
        def total(part: Any, how: str = "sum") -> fx.Node:
            if isinstance(part, Expr) and not counts_samples(part, self.samples):
                raise _NoFactError
            done[len(done), part] = fact = self.fact(how, part, f"{place}.{sum(map(_is_part, done))}")
            return fact

        def operand(value: Any) -> Any:
            if isinstance(value, Expr) and self.samples & symbols_in(value):
                return total(value)
            return self._of_step(value, place, done) if isinstance(value, fx.Node) else value

        if node in done or node.op == "placeholder" or node.target is Reading.of_step:
            return done.get(node, node)
        spec, sources = node.meta["spec"], list(filter(self.has_samples, node.all_input_nodes))
        if (
            _kind(node) is aten.max
            and isinstance(spec, TensorSpec)
            and spec.dtype in _WHOLE
            and not spec.shape
        ):
            # Positions of [1, length] stand for those of all samples, and another rank's may be longer.
            sources = [own for own in node.all_input_nodes if symbols_of(own.meta["spec"])]
        if not sources:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)
            done[node] = self.add(node.target, args, spec, kwargs)  # type: ignore[arg-type]
            return done[node]
        small = isinstance(spec, TensorSpec) and isinstance(spec.numel, int) and spec.numel <= _LARGEST_FACT
        if not small or _kind(node) not in (aten.mean, *_REDUCTIONS):
            raise _NoFactError
        self._require_apart(sources[0])
        if _kind(node) is aten.mean:
            entries = spec_of(sources[0]).numel // spec.numel
            sums = total(self.add(aten.mul.Tensor, (node, entries), spec))
            done[node] = self.add(operator.truediv, (sums, total(entries)), spec)
        else:
            done[node] = total(node, _REDUCTIONS[_kind(node)])
        return done[node]

    def _branch(self, gaps: Sequence[Guard], is_own_code: bool) -> list[bool] | None:
        """How comparisons with a number of samples come out for the whole step. None leaves them local."""
        names = {name for gap in gaps for name in symbols_in(gap.size)}
        if self.given.facts is None or self._checking or in_assertion():
            return None
        if own := names & self.own_symbols.keys():
            self.unsplit = self.unsplit or self.own_symbols[min(own)]
        if not is_own_code or not names & self.samples:
            return None
        truths = []
        for gap in gaps:
            terms = terms_of(gap.size)
            part = from_terms(term for term in terms if self.samples & symbols_in(from_terms([term])))
            counted = sorted(self.samples & symbols_in(part))
            if counts_samples(part, self.samples):
                name, gap = _TOTAL, Guard(gap.size - part + symbol(_TOTAL), gap.relation)
            elif len(counted) == 1:
                name, part = counted[0], symbol(counted[0])
            else:
                name = _TOTAL
                if counted:
                    self.cannot_split("compares numbers of samples")
            truths.append(self.fixed(self.add(Reading.holds, (gap, name, self.fact("sum", part)))))
        return truths


def _kind(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _as_size(value: Any) -> Size | None:
    """For a scalar that is computed from sizes alone, as by `torch.div(length, 2, rounding_mode="trunc")`."""
    if not isinstance(value, fx.Node):
        return value if isinstance(value, Expr) or type(value) is int else None
    kind, args = _kind(value), arguments(value)
    if kind is aten.full:
        return _as_size(args[1])
    if len(args) != 2 or None in (parts := list(map(_as_size, args))):
        return None
    if kind is aten.floor_divide or (kind is aten.div and value.kwargs.get("rounding_mode")):
        # Truncation is the same, since what is divided is a size.
        is_size = _kind(args[0]) is aten.full if isinstance(args[0], fx.Node) else isinstance(args[0], Expr)
        divides = is_size and isinstance(parts[0], Expr) and isinstance(parts[1], int) and parts[1] > 0
        return parts[0] // parts[1] if divides else None  # type: ignore[operator]
    return _ARITHMETIC[kind](*parts) if kind in _ARITHMETIC and not value.kwargs else None


def _is_part(key: Any) -> bool:
    return isinstance(key, tuple)


def _identity(value: Any) -> Any:
    """What tells arguments apart, without printing a tensor."""
    return id(value) if isinstance(value, Tensor | ops.Constant) else value


def chance_of(node: fx.Node) -> float | None:
    """`p`, if the node is `torch.rand([]) < p`."""
    draw, chance = (*arguments(node), None, None)[:2]
    is_comparison = node.target is aten.lt.Scalar and getattr(draw, "target", None) is ops.uniform
    return chance if is_comparison and isinstance(chance, int | float) else None


def constant_value(node: fx.Node, otherwise: Callable[[], Any]) -> Any:
    """For a trace that has no batch, as of a backward: the number that `node` always holds."""
    nodes = in_order(node.graph, ancestors(node))
    if any(own.op == "placeholder" or own.target is ops.draw_seed or symbols_of(own.args) for own in nodes):
        return otherwise()
    reading = Reading({}, {}, {}, {})
    with on_host():
        for own in nodes:
            reading.evaluate(own)
        return reading.values[node].item()
