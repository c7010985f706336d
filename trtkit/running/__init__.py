"""Running a model for its answers: `run`, and `Predictor` call after call."""
