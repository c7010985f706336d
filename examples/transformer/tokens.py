"""Batches for `--data`. For a real model, yield what its tokenizer gives for real text."""

import numpy as np


def load_data():
    """The check also runs at the shortest and the longest shape, so calibration needs to see such sentences."""
    random = np.random.default_rng(0)
    for _ in range(16):
        lengths = random.choice([1, 2, 8, 32, 64, 128], (4, 1))
        mask = (np.arange(lengths.max()) < lengths).astype(np.int64)
        yield {"input_ids": random.integers(1, 1000, mask.shape) * mask, "attention_mask": mask}
