"""The Python backend loads this file."""

from trtfuse.serving.backend import TritonPythonModel  # noqa: F401
