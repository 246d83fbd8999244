"""Turns a pipeline into an ordered stream of values that can be resumed after any of them."""
