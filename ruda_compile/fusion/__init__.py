"""General fusion: from the nodes of a graph to loop-level kernels. `passes/fuse.py` runs the stages."""

from ruda_compile.fusion.lowering import is_fusible, is_view
