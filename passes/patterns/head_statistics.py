"""Takes the logits' statistics while the loss has the logits."""

from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import add_item, add_node, ancestors, has_effect
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Step
from ruda_compile.ops.loss import LossRule


def share_logits(step: Step) -> None:
    """Afterwards a head's statistics and its loss on the same labels are one operator, with one matmul less.

    Not where the head is split over ranks.
    """
    graph = step.forward.graph
    for statistics in graph.find_nodes(op="call_function", target=ops.linear_logit_statistics):
        loss = next(
            (own for own in arguments(statistics)[0].users if _has_same_logits(own, statistics)), None
        )
        if loss is not None:
            _join(loss, statistics)


def _has_same_logits(loss: fx.Node, statistics: fx.Node) -> bool:
    args = arguments(loss)
    is_plain = (loss.target, len(args)) in ((ops.linear_row_losses, 6), (ops.linear_cross_entropy, 9))
    return is_plain and (*args[:4], LossRule(*args[5])._replace(smoothing=0.0)) == arguments(statistics)


def _join(loss: fx.Node, statistics: fx.Node) -> None:
    graph, first, spec = loss.graph, min(loss, statistics), loss.meta["spec"]
    late = sorted(own for own in ancestors(loss.args, stop=lambda own: own < first) if not own < first)
    if statistics in late or any(map(has_effect, late)):
        return
    for node in late:  # the rows' weights
        first.prepend(node)
    items = list(loss.users) if isinstance(spec, tuple) else [loss]
    specs = statistics.meta["spec"], *(spec if isinstance(spec, tuple) else [spec])
    with graph.inserting_before(first):
        joined = add_node(graph, ops.loss_with_statistics, loss.args, specs, loss)
        statistics.replace_all_uses_with(add_item(joined, 0))
        for item in items:
            item.replace_all_uses_with(add_item(joined, 1 if item is loss else 1 + arguments(item)[1]))
    for node in dict.fromkeys([*items, loss, statistics]):
        graph.erase_node(node)
