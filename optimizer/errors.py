"""The errors that users are meant to see. They are in the lowest layer, so that every layer can raise them."""


class Error(Exception):
    """An expected failure. The message names the cause; `exit_status` is what the CLI exits with."""

    exit_status = 2


class Unsupported(Error):
    """The model cannot have what was asked for. It never means that verification failed."""


class InvalidInput(Error):
    """A caller's array, buffer, text or prompt is wrong, so the same call would fail again.

    A server answers it as the client's fault. A damaged file, a failed run or a GPU fault is never one.
    """


class CheckFailed(Error):
    """A result differs from its source, or fewer nodes fused than a counts file expects."""

    exit_status = 1


class BuildFailed(Error):
    """TensorRT did not produce an engine."""

    exit_status = 3


class RunFailed(Error):
    """The runtime refused the model or these inputs. The message is the runtime's own."""


class DeviceFault(Error):
    """The GPU has failed in a way that leaves CUDA unusable until the process is started again."""


def one_line(error: object, limit: int = 400) -> str:
    """Another library's message, shortened to one line so that it can be quoted in ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
