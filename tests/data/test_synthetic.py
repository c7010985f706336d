import numpy as np
import pytest

from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.data.synthetic.pictures import draw_picture
from trtkit.spec.data import FoundSynthetic

NAMES = ("input_ids", "attention_mask", "token_type_ids")


def texts(table, tokenizer=None):
    inputs = [TensorSpec(name, "int64", (-1, -1)) for name in NAMES]
    shapes, largest = (dict.fromkeys(NAMES, (4, length)) for length in (32, 80))
    limits = {"input_ids": table, "token_type_ids": 2}
    data = open_dataset(FoundSynthetic(tokenizer=tokenizer), inputs, shapes, index_limits=limits, largest=largest)
    return [[batch.feed[name][0] for name in NAMES] for batch in data.batches(1)]


@pytest.mark.parametrize("table", [3, 50, 30522])
def test_texts_are_valid_and_of_mixed_lengths(table):
    samples = texts(table)
    for ids, mask, types in samples:
        assert 0 <= ids.min() <= ids.max() < table and mask[0] and (np.diff(mask) <= 0).all()
        assert (types <= mask).all() and not types[0] and len(set(ids[mask == 0])) <= 1
    lengths = {mask.sum() for _, mask, _ in samples}
    assert len(lengths) > 10 and min(lengths) < 8 and max(lengths) == 80


def test_special_tokens_come_from_the_tokenizer_or_the_size_of_the_table(tmp_path):
    def ends(samples):
        return {(ids[0], ids[mask.sum() - 1], *set(ids[mask == 0])) for ids, mask, _ in samples if not mask.all()}

    assert ends(texts(30522)) == {(101, 102, 0)} and len(ends(texts(40000))) > 2
    pytest.importorskip("tokenizers")
    (tmp_path / "vocab.txt").write_text("a\nthe\n.\n,\n[UNK]\n[SEP]\n[PAD]\n[CLS]\n")
    assert ends(texts(8, tmp_path)) == {(7, 5, 6)}


def test_pictures_have_the_spectrum_of_photographs():
    """Power along a row falls with the frequency, where that of noise is flat."""
    grey = [np.asarray(draw_picture(np.random.default_rng(seed), 64, 64).convert("L")) for seed in range(16)]
    power = (np.abs(np.fft.rfft(grey)) ** 2).mean((0, 1))[2:24]
    assert -2.2 < np.polyfit(np.log(np.arange(2, 24)), np.log(power), 1)[0] < -0.8
    assert np.min(grey) == 0 and np.max(grey) == 255
