"""Passes that replace standard ops with fused ops."""
