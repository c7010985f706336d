"""Number formats, and writing them into a graph. Graph in, graph out, and nothing is run."""
