"""Keeps what the blocks save for their backward in host memory."""

from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import add_node
from ruda_compile.ir.levels import Level
from ruda_compile.ir.sizes import symbols_in
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.ops.collectives import ROUTING_SYMBOLS


def offload_activations(step: Step, level: Level) -> None:
    """Afterwards each activation leaves the device when its block ends, and returns for its backward."""
    samples = {*step.batch_symbols, *ROUTING_SYMBOLS}
    for function in step.functions() if level.activations_on_host else ():
        if function.backward is None or function is step.forward:
            continue
        save = function.outputs[-1]
        for restore in function.backward.graph.find_nodes(op="call_function", target=ops.restore):
            for item in restore.users:
                value = arguments(save)[arguments(item)[1]]
                if is_tensor(value) and _is_activation(value, samples):
                    with function.graph.inserting_before(save):
                        save.update_arg(arguments(item)[1], _moved(ops.to_host, value))
                    readers = list(item.users)
                    with item.graph.inserting_before(min(readers)):
                        returned = _moved(ops.from_host, item)
                    for reader in readers:
                        reader.replace_input_with(item, returned)


def _is_activation(value: fx.Node, samples: set[str]) -> bool:
    """What has no samples, such as a table of positions, is shared by all blocks. A mask may be None."""
    spec = spec_of(value)
    return spec.dtype.is_floating_point and not samples.isdisjoint(symbols_in(spec.numel))


def _moved(target: ops.Op, value: fx.Node) -> fx.Node:
    return add_node(value.graph, target, (value,), spec_of(value), value)
