"""Batches for `--data`. For a real model, yield what its tokenizer gives for real text."""

import numpy as np


def load_data():
    random = np.random.default_rng(0)
    for _ in range(16):
        lengths = random.integers(4, 33, (4, 1))
        mask = (np.arange(32) < lengths).astype(np.int64)
        yield {"input_ids": random.integers(1, 1000, mask.shape) * mask, "attention_mask": mask}
