"""Records torch code that runs on fake tensors as a functional graph."""

from ruda_compile.tracing.replay import trace_function
