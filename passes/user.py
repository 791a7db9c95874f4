"""A user's own pass: a function that edits FX graphs, and its place in the pipeline."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.verifier import verify
from ruda_compile.errors import GraphError, RudaError, UnsupportedError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import map_sizes, remove_dead_nodes
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import Step
from ruda_compile.support.torch_private import OpOverload, schema_of, symbolic_kernels
from ruda_compile.tracing.shapes import SymbolicSizes

# Here every expert layer is a graph of its own, and a rewrite still gets its gradient for free.
_DEFAULT_PLACE = "autodiff"
# Kernels rely on the exact buffers that they were made for.
_LAST_PLACE = "fuse"


@dataclass(frozen=True)
class Pass:
    """`function(graph)` edits one `torch.fx.Graph` in place, or returns a new one.

    It is called for the model's graph and for each distinct block, `before` or `after` the named pass; by
    default, before "autodiff". `name` defaults to the function's.
    """

    function: Callable[[fx.Graph], Any]
    _: KW_ONLY
    before: str | None = None
    after: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UnsupportedError(
                f"A pass is a function of a torch.fx.Graph, not {self.function!r}. Give passes= a list of "
                "such functions, or of ruda_compile.Pass."
            )
        if self.before is not None and self.after is not None:
            raise UnsupportedError("A pass goes either before= or after= another. Leave one of them out.")


def with_user_passes(
    built_in: Mapping[str, Callable[[Step], None]], passes: Any
) -> dict[str, Callable[[Step], None]]:
    """Passes that ask for the same place run in the order in which they are given."""
    given = passes if isinstance(passes, list | tuple) else [] if passes is None else [passes]
    order, runs = ["capture", *built_in], dict(built_in)
    followers: dict[str, str] = {}
    for entry in (entry if isinstance(entry, Pass) else Pass(entry) for entry in given):
        name, anchor = _name(entry, order), entry.after or entry.before or _DEFAULT_PLACE
        if anchor not in order:
            raise UnsupportedError(f"There is no pass {anchor!r}. The passes are {', '.join(order)}.")
        place = order.index(followers.get(anchor, anchor)) + 1 if entry.after else order.index(anchor)
        if not 0 < place <= order.index(_LAST_PLACE):
            raise UnsupportedError(f"Pass {name} must come after capture and before {_LAST_PLACE}.")
        if entry.after:
            followers[anchor] = name
        order.insert(place, name)
        runs[name] = _Runner(name, entry.function)
    return {name: runs[name] for name in order[1:]}


def _name(entry: Pass, taken: Sequence[str]) -> str:
    if entry.name in taken:
        raise UnsupportedError(f"There already is a pass named {entry.name!r}. Choose another name.")
    function = getattr(entry.function, "func", entry.function)  # a partial has no name of its own
    stem = str(entry.name or getattr(function, "__name__", type(function).__name__).strip("<>"))
    names = (stem, *(f"{stem}_{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


@dataclass(frozen=True)
class _Runner:
    """Shows the function fake tensors in `meta["val"]`, then works out the shapes of what it changed."""

    name: str
    edit: Callable[[fx.Graph], Any]

    def __call__(self, step: Step) -> None:
        sizes = SymbolicSizes(step.hints)
        for function in step.functions():
            if function is not step.prepare:
                self._rewrite(function, sizes)
        verify(step, self.name)

    def _rewrite(self, function: Function, sizes: SymbolicSizes) -> None:
        interface = _interface(function)
        for node in function.graph.nodes:
            node.meta.update(val=_example(node.meta.get("spec"), sizes), signature=_signature(node))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Raw SymInt")  # `_complete` turns them into sizes
                result = self.edit(function.graph)
        except RudaError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise GraphError(f"Pass {self.name} failed on {function.name}: {cause}") from error
        graph = function.graph if result is None else getattr(result, "graph", result)
        if not isinstance(graph, fx.Graph):
            raise GraphError(
                f"Pass {self.name} returned a {type(result).__name__}. Edit the graph and return None, or "
                "return a torch.fx.Graph."
            )
        function.graph = graph
        remove_dead_nodes(graph)
        seen: set[fx.Node] = set()
        for node in graph.nodes:
            early = set(node.all_input_nodes) - seen
            if fault := "reads a value before it is made" if early else _complete(node, sizes):
                raise GraphError(f"After pass {self.name}, {node.name} in {function.name} {fault}.")
            seen.add(node)
        if _interface(function) != interface:
            raise GraphError(
                f"Pass {self.name} changed the inputs or results of {function.name} from {interface} to "
                f"{_interface(function)}. Keep their number, shapes and dtypes."
            )


def _specs(values: Any) -> Any:
    return fx.map_arg(values, lambda node: node.meta.get("spec"))


def _interface(function: Function) -> Any:
    return _specs(function.inputs), _specs(list(function.outputs))


def _signature(node: fx.Node) -> Any:
    """All that decides the shape of a node's result."""
    return node.target, repr(_specs((node.args, node.kwargs)))


def _example(spec: Any, sizes: SymbolicSizes) -> Any:
    if isinstance(spec, tuple):
        return tuple(_example(part, sizes) for part in spec)
    return sizes.tensor(spec) if isinstance(spec, TensorSpec) else map_sizes(spec, sizes.symint)


def _complete(node: fx.Node, sizes: SymbolicSizes) -> str | None:
    """Give a new or changed node its shape and origin, or say what is wrong with it."""
    node.meta.pop("val", None)
    if node.meta.pop("signature", None) == _signature(node) or node.op in ("placeholder", "output"):
        return None
    target: Any = node.target
    if isinstance(target, OpOverload) and schema_of(target).is_mutable:
        return f"calls {target}, which works in place. Use the overload that returns a new tensor"
    if isinstance(target, Function) or getattr(target, "has_effect", False):
        return None if "spec" in node.meta else "has no shape"
    if node.op != "call_function" or not (
        isinstance(target, OpOverload | ops.Op) or target is operator.getitem
    ):
        called = target if isinstance(target, str) else target_name(target)
        return f"calls {called}. Use an ATen overload, such as torch.ops.aten.mul.Tensor"
    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), sizes.size)
    try:
        node.meta["spec"] = _result_spec(node, sizes)
    except Exception as error:
        return f"cannot call {target_name(target)} on {_specs(node.args)}: {str(error).rstrip('.')}"
    for key in ("module", "source"):
        known = (other.meta[key] for other in (node, *node.all_input_nodes, *node.users) if key in other.meta)
        node.meta[key] = next(known, "")
    return None


def _result_spec(node: fx.Node, sizes: SymbolicSizes) -> Any:
    target: Any = node.target
    if target is operator.getitem:
        return target(*_specs(node.args))
    values = map_sizes((node.args, node.kwargs), sizes.symint)
    args, kwargs = fx.map_arg(values, lambda source: _example(source.meta["spec"], sizes))
    with sizes.fake_mode, symbolic_kernels(), torch.no_grad():
        result = getattr(target, "shape_rule", target)(*args, **kwargs)
    if isinstance(result, tuple | list):
        return tuple(None if part is None else sizes.spec(part) for part in result)
    return sizes.spec(result)
