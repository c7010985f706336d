"""What a search minimizes for a model that picks a token at each position."""

import numpy as np
import pytest

from tests.evaluation import prepared
from tests.support.models import normal, softmax

MASK = np.tile([1, 1, 1, 1, 0, 0], (4, 1))
LOGITS = 3 * normal(4, 6, 200) - 100  # as far from zero as GPT-2's
NOISE = 0.3 * np.random.default_rng(1).normal(size=LOGITS.shape).astype(np.float32)


def loss(got, want=LOGITS, name="logits"):
    evaluator = prepared.evaluator({"attention_mask": MASK}, [{name: want}], mask="attention_mask", for_search=True)
    return prepared.outcome(evaluator, {name: got}).loss


def test_a_large_shift_of_all_logits_counts_for_less_than_slight_noise():
    assert 0 < loss(LOGITS + 3) < loss(LOGITS + NOISE) / 100


def test_an_embedding_is_still_judged_by_its_error():
    assert loss(LOGITS + 3, name="last_hidden_state") > 50 * loss(LOGITS + NOISE, name="last_hidden_state")


def test_unlikely_tokens_count_for_little():
    likely = np.quantile(LOGITS, 0.9, axis=-1, keepdims=True) < LOGITS
    assert 0 < loss(LOGITS + NOISE * ~likely) < loss(LOGITS + NOISE * likely) / 100


def test_padding_counts_for_nothing():
    assert loss(LOGITS + NOISE * (MASK == 0)[..., None]) == 0


def test_probabilities_are_judged_as_their_logits_are():
    assert loss(softmax(LOGITS + NOISE), softmax(LOGITS)) == pytest.approx(loss(LOGITS + NOISE), rel=0.25)


def test_tokens_that_the_model_masks_leave_the_others_to_judge():
    want = np.where(np.arange(200) < 5, LOGITS, -np.inf)
    assert 0 < loss(want + 3, want) < loss(want + NOISE, want) / 10 < 1


def test_a_nan_is_the_worst_of_losses():
    assert loss(np.where(NOISE > 0.5, np.nan, LOGITS)) == np.inf
