"""Each fused op's definition: inputs, ONNX body, shapes and launch. Nothing here imports Triton or CUDA."""
