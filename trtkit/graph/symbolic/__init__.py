"""Symbolic shape inference: what can be proved of a tensor's sizes and values for every input that a model takes."""
