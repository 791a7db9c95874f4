"""Facts about a graph: dependence on samples, the collective schedule, costs, and the verifier."""
