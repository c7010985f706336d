"""Timing an engine and its layers."""
