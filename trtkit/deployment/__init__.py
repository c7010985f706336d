"""What lies behind `export`: an engine as Triton and DeepStream want it."""
