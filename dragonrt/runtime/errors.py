"""The two failures that are not bad arguments."""


class GpuUnavailableError(RuntimeError):
    """The GPU or a library that it needs cannot be used. The message names the fix."""


class CompileError(RuntimeError):
    """A template did not render or compile. The message names the file and the line."""
