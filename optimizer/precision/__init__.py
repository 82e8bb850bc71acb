"""Work out how to quantize a fused graph: the scales, and the projections to leave out."""
