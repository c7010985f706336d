"""`--decode`: what a task reads from the outputs on the host, done in the graph."""
