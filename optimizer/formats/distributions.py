"""NVIDIA's two distributions of TensorRT, and the GPUs that TensorRT-RTX covers."""

FULL, RTX = "tensorrt", "tensorrt_rtx"  # module names
DISTRIBUTIONS = {FULL: "TensorRT", RTX: "TensorRT-RTX"}
RTX_GPUS = (75, 80, 86, 89, 120, 121)
RTX_DEFAULT_GPUS = (80, 86, 89, 120, 121)  # its default is all of them but Turing
_INSTALL_FULL = "install full TensorRT, which is trtfuse's `tensorrt` extra"


def advice_for(arch: int) -> str:
    """How to get an engine for this GPU, when the one that TensorRT-RTX built does not run on it."""
    if arch in RTX_GPUS:
        return f"build with --gpu sm_{arch} for that"
    if arch < min(RTX_GPUS):
        return f"TensorRT needs sm_{min(RTX_GPUS)} or later"
    return f"TensorRT-RTX does not cover it, so {_INSTALL_FULL}"
