"""The default gate: its smooth figures, and that a few samples tell a good model from a bad one."""

import numpy as np
import pytest

from trtkit.evaluation.boxes.geometry import Boxes
from trtkit.evaluation.boxes.precision import Criterion
from trtkit.evaluation.stand_ins import BoxChange, Flips
from trtkit.evaluation.tasks.classify import Classify
from trtkit.evaluation.tasks.detect import Detect


def flips(got, want):
    figure = Flips(lambda outputs, _: outputs["y"])
    [value] = figure.values([figure.measure({"y": got}, {"y": want}, None, (None, None))]).values()
    return value


def logits(count, noise, seed=0, classes=100):
    """Scores whose winner leads by 5 on average, and the same with noise."""
    random = np.random.default_rng(seed)
    want = 1.5 * random.normal(size=(count, classes))
    want[:, 0] = want[:, 1:].max(1) + random.exponential(5, count)
    return want + noise * random.normal(size=want.shape), want


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


@pytest.mark.parametrize("form", [np.asarray, softmax, lambda scores: scores / 100], ids=["logits", "softmax", "tiny"])
@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_the_expected_share_of_changed_answers_is_the_counted_one(form, noise):
    got, want = logits(20000, noise)
    assert flips(form(got), form(want)) == pytest.approx((got.argmax(1) != want.argmax(1)).mean(), rel=0.3)


def test_sixteen_samples_tell_a_good_classifier_from_a_bad_one():
    """One changes 1 answer in 100, and the other 9. Counting would pass the second a quarter of the time."""
    for seed in range(50):
        assert flips(*logits(16, 0.09, seed)) < Classify.default_drop < flips(*logits(16, 0.8, seed))


def test_answers_that_were_clear_count_when_they_change():
    got, want = logits(200, 0)
    got[np.argsort(-want[:, 0])[:20], 0] = -9
    assert flips(got, want) >= 0.1


def test_masked_classes_and_probabilities_that_underflow_change_nothing():
    want = logits(32, 0)[1]
    assert flips(softmax(4 * want).astype(np.float16), softmax(4 * want)) < 0.001
    want[:, 2:] = -np.inf
    assert flips(want, want) == 0 and flips(want * np.nan, want) == np.inf


CORNERS = np.array([[0, 0, 0.2, 0.2], [0.5, 0.5, 0.9, 0.9], [0.3, 0, 0.5, 0.2]])
WANT = Boxes(CORNERS, np.array([0, 1, 1]), np.array([0.9, 0.8, 0.6]))


@pytest.mark.parametrize(
    ("got", "passes"),
    [
        (WANT[::-1], True),
        (Boxes(CORNERS + 0.002, WANT.classes, WANT.scores - 0.05), True),
        (Boxes(CORNERS + 0.02, WANT.classes, WANT.scores), False),
        (Boxes(CORNERS, WANT.classes, WANT.scores * 0.7), False),
        (Boxes(CORNERS, WANT.classes[::-1], WANT.scores), False),
        (WANT[:2], False),
        (Boxes(CORNERS[[0, 1, 2, 0]], np.array([0, 1, 1, 1]), WANT.scores[[0, 1, 2, 2]]), False),
        (WANT[:0], False),
    ],
    ids=["reordered", "rounded", "moved", "less sure", "other classes", "one lost", "one more", "none"],
)
def test_the_change_of_the_boxes(got, passes):
    figure = BoxChange([Criterion()])
    [value] = figure.values([figure.measure({}, {}, None, (got, WANT))]).values()
    assert (value < Detect.default_drop) == passes


@pytest.mark.parametrize(("score", "passes"), [(0.2, True), (0.3, False)])
def test_only_confident_boxes_count_behind_a_pictures_best(score, passes):
    corners, scores = np.tile(CORNERS[0], (100, 1)), np.r_[np.full(20, 0.9), np.full(80, score)]
    want = Boxes(corners, np.arange(100), scores)
    figure = BoxChange([Criterion()])
    [value] = figure.values([figure.measure({}, {}, None, (want[:20], want))]).values()
    assert (value < Detect.default_drop) == passes
