"""A step's forward and backward as MLIR, through torch-mlir.

`plain` rewrites the step as calls on tensors of fixed shapes, `regions` cuts those at the collectives and
has torch-mlir lower each piece, and `module` joins the pieces.
"""

from ruda_compile.inspection.mlir.module import export
