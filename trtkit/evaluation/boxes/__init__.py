"""Reading a detector's outputs as boxes, and scoring those."""
