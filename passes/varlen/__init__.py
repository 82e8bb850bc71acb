"""Padding removal."""
