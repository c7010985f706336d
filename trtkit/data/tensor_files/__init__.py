"""Tensors on disk: the files of a dump folder, which follow trtexec's, and Polygraphy's JSON."""
