"""Samples that stand in for data: pictures, token sequences, and noise for the other inputs."""
