"""Proving from a graph that each sample of a batch gets the answer that it would get alone. Nothing is run.

The batch axis is followed from the inputs to the outputs with symbolic sizes, so the proof holds for every value and
every shape in the profiles. An operator that has no rule here ends it.
"""
