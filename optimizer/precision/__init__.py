"""The stage Plan: which tensors stay in fp32, and how each projection goes into 8 bits."""
