"""The errors that ruda-compile raises on purpose."""


class RudaError(Exception):
    """Base of every error raised on purpose. The message names the cause and the way out."""


class MeshError(RudaError):
    """The mesh does not fit the running ranks or the model."""


class CaptureError(RudaError):
    """The model cannot be traced."""


class UnsupportedError(RudaError):
    """The request is understood, but cannot be computed exactly."""


class SamplesMixError(UnsupportedError):
    """A graph lets samples affect each other. `node` is where, and `fault` says how."""

    node: object = None
    fault: str = ""


class DocumentsMixError(UnsupportedError):
    """A model might let the documents of a packed sequence affect each other."""


class BatchError(RudaError):
    """A batch does not fit the model."""


class BudgetError(RudaError):
    """A step cannot fit into `memory_budget`."""


class BuildError(RudaError):
    """A kernel cannot be built or loaded on this machine."""


class CheckpointError(RudaError):
    """Weights or a checkpoint cannot be read or written, or do not fit the model."""


class CommunicationError(RudaError):
    """A collective failed, or the ranks disagree on what to do."""


class GraphError(RudaError):
    """A pass left the graph in a state that breaks one of its rules."""


class UsageError(RudaError):
    """An option of a command, or a file that it names, cannot be used."""
