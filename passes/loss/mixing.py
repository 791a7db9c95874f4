"""Makes a loss exact whose samples affect each other, by a sum or a gather where they meet."""

from collections import Counter

import torch
from torch import fx

from ruda_compile.analysis.sample_dependence import Scope, refusal, sample_scopes
from ruda_compile.analysis.sample_order import check_sample_order
from ruda_compile.errors import SamplesMixError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import remove_dead_nodes, symbols_of, where
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.sizes import Expr
from ruda_compile.ir.specs import arguments, is_tensor
from ruda_compile.ir.step import Join, Step
from ruda_compile.ir.step_sizes import in_step
from ruda_compile.ops.step_samples import of_step, sum_over_ranks
from ruda_compile.passes.loss.buffers import unsummed_updates
from ruda_compile.passes.loss.gathering import Gathering, InseparableError, marked
from ruda_compile.passes.loss.own_gradients import check_own_functions
from ruda_compile.passes.loss.statistics import Statistics, is_sum, note_step_sizes

aten = torch.ops.aten

_WITH_A_NUMBER = {aten.add, aten.sub, aten.mul, aten.div}


def complete_mixing(step: Step) -> None:
    """Afterwards samples meet only in sums, of which a gather is one.

    A sum that flows back into samples or into a buffer is a `sum_over_ranks`, and then `step.join` is set.
    A graph that cannot be brought into this form is left as it is, and runs unsplit.
    """
    if step.results is not None or not (error := _next_fault(step)):
        return
    mended, first = step.copy(), error
    try:
        while error := _next_fault(mended):
            _mend(mended, error)
        for function in mended.functions():
            _sum_marked_values(mended, function)
    except (InseparableError, SamplesMixError):
        node = (error or first).node
        assert isinstance(node, fx.Node)
        step.run_unsplit(f"{target_name(node.target)} {where(node)} {(error or first).fault}")
    else:
        vars(step).update(vars(mended))
        note_step_sizes(step)


def _next_fault(step: Step) -> SamplesMixError | None:
    graph, loss, samples = step.forward.graph, step.forward.outputs[0], step.batch_symbols
    try:
        results = [loss, *unsummed_updates(step)]
        _require_sums(scopes := sample_scopes(graph, results, samples))
        for function in step.functions():
            if marks := _marks(function):
                _require_sums(sample_scopes(function.graph, marks, samples))
        check_sample_order(step, results)
        check_own_functions(step)
        for update in results[1:]:
            if scopes[update] is Scope.REDUCED:
                raise refusal(update, "updates a buffer from the samples")
    except SamplesMixError as error:
        return error
    return None


def _require_sums(scopes: dict[fx.Node, Scope]) -> None:
    for node, scope in scopes.items():
        sources = {scopes[source] for source in node.all_input_nodes}
        if isinstance(node.target, Function) and Scope.REDUCED in sources:
            raise refusal(node, "is given a statistic of the whole batch")
        if scope is Scope.REDUCED and not isinstance(node.target, Function) and not is_sum(node, scopes):
            raise refusal(node, "reduces over samples in a way that is not a sum")


def _mend(step: Step, error: SamplesMixError) -> None:
    node, samples = error.node, step.batch_symbols
    assert isinstance(node, fx.Node)
    function = next((own for own in step.functions() if own.graph is node.graph), None)
    if function is None or node.op == "placeholder" or node.meta.get("gathers"):
        raise InseparableError
    scopes = sample_scopes(node.graph, node.all_input_nodes, samples)
    statistics = [source for source in node.all_input_nodes if scopes[source] is Scope.REDUCED]
    has_samples = bool(samples & symbols_of(node.meta["spec"]))
    gathering = Gathering(node, samples, in_block=function is not step.forward)
    if not has_samples and node in function.outputs and is_sum(node, scopes):
        if not is_tensor(node) or node.target is of_step or node is step.forward.outputs[0]:
            raise InseparableError
        mark = marked(node)
        function.outputs = tuple(mark if own is node else own for own in function.outputs)
    elif statistics and (has_samples or isinstance(node.target, Function)):
        # A gather of small values costs a second forward, but lets the micro-batches run one at a time.
        if gathering.ends_the_loss and not gathering.lengths:
            gathering.run()
        else:
            for source in statistics:
                node.replace_input_with(source, marked(source))
    elif has_samples and _takes_the_batch_size(node, samples):
        node.update_arg(1, in_step(arguments(node)[1], samples))
    else:
        gathering.run()
    remove_dead_nodes(node.graph)


def _takes_the_batch_size(node: fx.Node, samples: frozenset[str]) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _WITH_A_NUMBER:
        return False
    return isinstance(number := arguments(node)[1], Expr) and bool(samples & symbols_of(number))


def _marks(function: Function) -> list[fx.Node]:
    return list(function.graph.find_nodes(op="call_function", target=of_step))


def _sum_marked_values(step: Step, function: Function) -> None:
    if not (marks := _marks(function)):
        return
    graph, places = function.graph, Counter[str]()
    scopes = sample_scopes(graph, marks, step.batch_symbols)
    statistics = Statistics(graph, scopes, step.batch_symbols)
    for mark in marks:
        source = mark.meta.get("source", "").rpartition("/")[2]
        place = f"{mark.meta.get('module', '')} {source} {places[source + mark.meta.get('module', '')]}"
        places[source + mark.meta.get("module", "")] += 1
        with graph.inserting_before(mark):
            value = statistics.of_step(arguments(mark)[0])
            if statistics.finish(sum_over_ranks, place):
                step.join = step.join or Join(False, f"the samples meet {where(mark)}")
        scopes[value] = Scope.SHARED
        mark.replace_all_uses_with(value)
    remove_dead_nodes(graph)
