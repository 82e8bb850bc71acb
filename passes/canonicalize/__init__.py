"""Passes that rewrite standard ops into one spelling, still in standard ops."""
