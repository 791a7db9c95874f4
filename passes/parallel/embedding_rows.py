"""Sends an embedding's gradient as the rows that were looked up, not as a whole table."""

from ruda_compile import ops
from ruda_compile.ir.graph import add_node, remove_dead_nodes
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step


def reduce_embedding_rows(step: Step) -> None:
    """Afterwards a bucket whose only gradient comes from one lookup is reduced by `reduce_rows`.

    A tied table is left alone: the head's gradient is dense anyway.
    """
    if step.backward is None:
        return
    for node in step.backward.graph.find_nodes(op="call_function", target=ops.reduce_scatter):
        bucket, names, (table, *others) = arguments(node)
        if table.target is ops.embedding_gradient and not others and table.args[4] is None:
            rows, ids, _, skipped_id, _ = table.args
            if spec_of(rows).dtype != step.layout.parameters[names[0]].compute_dtype:
                continue
            with node.graph.inserting_before(node):
                sparse = add_node(
                    node.graph, ops.reduce_rows, (bucket, names, rows, ids, skipped_id), None, node
                )
            node.replace_all_uses_with(sparse)
            node.graph.erase_node(node)
    remove_dead_nodes(step.backward.graph)
