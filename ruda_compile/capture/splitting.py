"""Decides which sizes of a traced step count its samples, or that it cannot be split over ranks."""

from torch import fx, nn

from ruda_compile.analysis.sample_dependence import OWN_ROWS, sample_scopes
from ruda_compile.analysis.sample_order import IN_ORDER, check_order_in
from ruda_compile.errors import SamplesMixError
from ruda_compile.ir.batch import COUNTED, is_batch_symbol
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import ancestors, symbols_of, where
from ruda_compile.ir.sizes import Size, symbol, symbols_in
from ruda_compile.ir.step import Step, input_of
from ruda_compile.support.torch_private import pytree
from ruda_compile.tracing.source import is_library_line
from ruda_compile.tracing.values import ValueReader


def find_samples(step: Step, model: nn.Module, reader: ValueReader, replacements: dict[str, Size]) -> None:
    """Afterwards `step.batch_symbols` is set, and `step.join` if the samples cannot be kept apart."""
    sizes, media = reader.sizes, reader.given.media
    names = {name for name in sizes.actual if is_batch_symbol(name) and name not in replacements}
    # What has an entry for each position, as `positions` [length] does, has no samples of its own.
    names -= {str(size) for name, size in replacements.items() if name.startswith("length")} - {"batch"}
    entries = [(feed.key, node) for node in step.forward.inputs if (feed := input_of(node))]
    images = [node for key, node in entries if key in media]
    main = symbols_in(replacements.get("batch", symbol("batch")))
    ragged = bool(images) and (
        reader.is_ragged or any(not names & symbols_of(node.meta["spec"].shape[:1]) for node in images)
    )
    if images and not ragged and step.results is None:
        ragged = _finds_images_by_index(step, frozenset(names), main)
    if ragged:
        names -= symbols_of([node.meta["spec"] for node in images]) - main
    step.batch_symbols = frozenset(names)
    if step.results is not None:
        return
    counts = () if ragged else [name for name in reader.symbols if name.startswith(COUNTED)]
    used = symbols_of(
        [
            (node.args, node.meta.get("spec"))
            for own in step.functions()
            for node in own.graph.nodes
            if node.users
        ]
    )
    if line := sizes.batch_size_fixed_at(*counts):
        step.run_unsplit(f"the model fixes the batch size near {line}")
    elif own := (used | replacements.keys()) & reader.own_symbols.keys():
        step.run_unsplit(reader.own_symbols[min(own)])
    elif why := reader.unsplit or (ragged and _unproven_images(step, model, images)):
        step.run_unsplit(why)


def _finds_images_by_index(step: Step, samples: frozenset[str], main: set[str]) -> bool:
    """Whether all that is wrong is that the library computes where each image's rows lie."""
    loss = step.forward.outputs[0]
    try:
        sample_scopes(step.forward.graph, loss, samples)
    except SamplesMixError:
        return False
    try:
        check_order_in(step.forward, [loss], samples, step.hints)
    except SamplesMixError as error:
        meta = getattr(error.node, "meta", {})
        return is_library_line(meta.get("source", "")) and not main & symbols_of(meta.get("spec"))
    return False


def _unproven_images(step: Step, model: nn.Module, images: list[fx.Node]) -> str | None:
    """Where sizes do not show whose rows are whose, transformers' code is taken to encode each image alone.

    That is only so for its own code, and for rows that reach the loss by way of the samples.
    """

    def has_samples(node: fx.Node) -> bool:
        return bool(step.batch_symbols & symbols_of(node.meta.get("spec")))

    rows = set(images)
    for node in step.forward.graph.nodes:
        if node.meta.get(IN_ORDER):
            node.meta[OWN_ROWS] = True
        follows = node.meta.get(IN_ORDER) or rows.intersection(node.all_input_nodes)
        if follows and node.op != "output" and not has_samples(node):
            rows.add(node)
    for node in rows:
        inner = node.target.graph.nodes if isinstance(node.target, Function) else ()
        for own in (node, *inner):
            if own.meta.get("source") and not is_library_line(own.meta["source"]):
                return f"the model works on the images of all samples at once {where(own)}"
    if direct := rows & ancestors(pytree.tree_leaves(step.forward.outputs), stop=has_samples):
        return f"the model reduces over the images of all samples {where(max(direct))}"
    for name, module in model.named_modules():
        if module.training and "BatchNorm" in type(module).__name__:
            return f"the model normalises over the images of all samples in {name}"
    return None
