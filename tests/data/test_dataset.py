import gc
import tempfile
import tracemalloc

import numpy as np
import pytest

from tests.support import models
from trtkit import DataFiles, InputError, RandomData, TrtkitError
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import batch_inputs, open_dataset
from trtkit.data.fingerprints import fingerprint

ROWS = np.arange(30, dtype=np.float32).reshape(10, 3)


def specs(**inputs):
    """A shape, or a type and a shape."""
    typed = {name: spec if spec and isinstance(spec[0], str) else ("float32", spec) for name, spec in inputs.items()}
    return [TensorSpec(name, *spec) for name, spec in typed.items()]


def dataset(data, shapes=None, **inputs):
    return open_dataset(data, specs(**(inputs or {"x": (-1, 3)})), shapes or {})


def rows(data, name="x"):
    return np.concatenate([batch.feed[name][: batch.count] for batch in data.batches(4)])


@pytest.mark.parametrize(
    ("inputs", "want"),
    [
        ({"ids": (-1, -1), "mask": (-1, -1)}, {"ids", "mask"}),
        ({"gain": (8,), "x": (4, 3, 8, 8), "label": (4,), "t": ()}, {"x", "label"}),
        ({"table": (5, 7), "x": (-1, 7)}, {"x"}),
        ({"x": (1, 3, 8, 8), "boxes": (-1, 4)}, {"x"}),
        ({"x": (10,)}, set()),
    ],
)
def test_batch_inputs(inputs, want):
    assert batch_inputs(specs(**inputs)) == want


def test_a_dynamic_batch_ends_short():
    assert [batch.feed["x"].shape[0] for batch in dataset(ROWS).batches(4)] == [4, 4, 2]
    np.testing.assert_array_equal(rows(dataset(ROWS)), ROWS)


def test_a_fixed_batch_is_filled_by_repeating():
    batches = list(dataset(ROWS, x=(4, 3)).batches(100))
    assert [batch.count for batch in batches] == [4, 4, 2]
    np.testing.assert_array_equal(batches[-1].feed["x"], ROWS[[8, 9, 8, 9]])


def test_different_lengths_go_in_separate_batches():
    data = dataset([{"ids": np.ones((1, n), int)} for n in (3, 7, 7, 20)], ids=("int32", (-1, -1)))
    assert [batch.feed["ids"].shape for batch in data.batches(8)] == [(1, 3), (2, 7), (1, 20)]


def test_inputs_with_no_batch_axis_are_passed_whole():
    feeds = [{"t": t, "gain": np.ones(5), "x": ROWS[:2]} for t in (1.0, 1.0, 2.0)]
    first, second = dataset(feeds, t=(), gain=(5,), x=(-1, 3)).batches(8)
    assert {name: array.shape for name, array in first.feed.items()} == {"t": (), "gain": (5,), "x": (4, 3)}
    assert (first.feed["t"], second.feed["t"], second.count) == (1, 2, 2)


def test_a_feed_whose_leading_sizes_disagree_stays_whole():
    data = dataset([{"a": ROWS[:2], "b": ROWS[:5]}] * 2, a=(-1, 3), b=(-1, 3))
    assert [(len(batch.feed["a"]), len(batch.feed["b"]), batch.count) for batch in data.batches(8)] == [(2, 5, 1)] * 2


def test_a_model_with_no_batch_axis_takes_a_stack_of_samples():
    np.testing.assert_array_equal([batch.feed["x"] for batch in dataset(ROWS, x=(3,)).batches(4)], ROWS)


@pytest.mark.parametrize("items", [list(ROWS), [ROWS[:7], ROWS[7:]], [ROWS.reshape(5, 2, 3)], [{"x": ROWS.tolist()}]])
def test_samples_batches_and_stacks_mean_the_same(items):
    data = dataset(iter(items))
    np.testing.assert_array_equal(rows(data), ROWS)
    np.testing.assert_array_equal(rows(data), ROWS)


def test_split_is_seeded_and_disjoint():
    chosen, rest = dataset(ROWS).split(3)
    assert len(chosen) == 3
    assert sorted([*rows(chosen)[:, 0], *rows(rest)[:, 0]]) == ROWS[:, 0].tolist()
    np.testing.assert_array_equal(rows(chosen), rows(dataset(ROWS).split(3)[0]))
    assert rows(chosen).tolist() != rows(dataset(ROWS).split(3, seed=1)[0]).tolist()


@pytest.mark.parametrize(("count", "size"), [(0, 0), (3, 4), (8, 8), (9, 10), (50, 10)])
def test_split_keeps_fixed_batches_together(count, size):
    chosen, rest = dataset(ROWS, x=(4, 3)).split(count)
    assert (len(chosen), len(rest)) == (size, 10 - size)
    assert all(batch.feed["x"][0, 0] % 12 == 0 for part in (chosen, rest) for batch in part.batches(1))


def test_feed_repeats_and_crops():
    data = dataset(ROWS[:2], x=(-1, -1))
    assert data.feed({"x": (3, 4)})["x"].tolist() == [[0, 1, 2, 0], [3, 4, 5, 3], [0, 1, 2, 0]]
    assert data.feed({"x": (1, 2)})["x"].tolist() == [[0, 1]]


def npy_folder(path):
    for index, row in enumerate(ROWS):
        np.save(path / f"{index}.npy", row)
    (path / "notes.txt").write_text("not data")


def polygraphy_json(path):
    from polygraphy.json import save_json

    save_json([{"x": ROWS[:4]}, {"x": ROWS[4:]}], str(path))


def script(path):
    (path.parent / "rows_helper.py").write_text(f"ROWS = {ROWS.tolist()}")
    path.write_text("from rows_helper import ROWS\ndef load_data():\n    for row in ROWS: yield {'x': [row]}\n")


WRITERS = {
    "a.npy": lambda path: np.save(path, ROWS),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(ROWS)),
    "big-endian.npy": lambda path: np.save(path, ROWS.astype(">f8")),
    "named.npz": lambda path: np.savez_compressed(path, x=ROWS, labels=np.arange(10)),
    "unnamed.npz": lambda path: np.savez(path, ROWS),
    "": npy_folder,
    "inputs.json": polygraphy_json,
    "loader.py": script,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_format(tmp_path, name):
    WRITERS[name](tmp_path / name)
    got = rows(dataset(DataFiles(tmp_path / name)))
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, ROWS)
    assert len(dataset(DataFiles(tmp_path / name, samples=3))) == 3
    assert (fingerprint(DataFiles(tmp_path / name)) is None) == (name == "loader.py")


def cut_short(path):
    np.save(path, ROWS)
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", cut_short, "cut short"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "pickled"),
        ("a.npy", lambda path: path.write_text("<html>"), "not in numpy's format"),
        ("a.npy", lambda path: np.save(path, ROWS[:0]), "no samples"),
        ("a.npy", lambda path: np.save(path, ROWS.T), "3x10 in a.npy, but the input is .x3"),
        ("a.npz", lambda path: path.write_bytes(b"PK\3\4"), "Cannot use"),
        ("a.npz", lambda path: np.savez(path, xs=ROWS), "no array for the input 'x'. Did you mean xs"),
        ("a.json", lambda path: path.write_text("[1]"), "Polygraphy"),
        ("a.json", lambda path: path.write_text('{"x": {"array": "UEsDBA=="}}'), "Polygraphy"),
        ("a.py", lambda path: path.write_text("x = 1"), "load_data"),
        ("a.npy", lambda path: None, "Cannot read"),
    ],
)
def test_bad_files(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        dataset(DataFiles(tmp_path / name))


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.nan, "float32"), (-np.inf, "float32"), (1e6, "float16"), (0.5, "int64")]
)
def test_a_value_that_cannot_be_used_names_its_sample_and_tensor(tmp_path, value, dtype):
    bad = ROWS.copy()
    bad[7, 1] = value
    np.save(tmp_path / "a.npy", bad)
    with pytest.raises(InputError, match=r"'x' has .* in a\.npy\[7\]"):
        rows(dataset(DataFiles(tmp_path / "a.npy"), x=(dtype, (-1, 3))))


def test_a_mask_may_hold_minus_infinity_only():
    assert rows(dataset(np.float32([[0, -np.inf]]), mask=(1, 2)), "mask")[0, 1] == -np.inf
    with pytest.raises(InputError, match="infinite"):
        rows(dataset(np.float32([[0, np.inf]]), mask=(1, 2)), "mask")


def test_a_source_that_raises_names_the_sample():
    def source():
        yield from ROWS[:2]
        raise OSError("the share is gone")

    with pytest.raises(TrtkitError, match="item 2: OSError: the share is gone") as caught:
        dataset(source())
    assert caught.value.exit_code == 1


def test_a_bare_path_is_not_taken_for_an_iterable():
    with pytest.raises(InputError, match="ImageFolder"):
        dataset("images")


def test_an_iterable_is_kept_on_disk_and_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracemalloc.start()
    data = dataset((models.normal(1, 8192, seed=seed) for seed in range(400)), x=(-1, 8192))
    assert sum(batch.count for batch in data.batches(2)) == 400
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 8192 * 4 / 3
    assert list(tmp_path.iterdir())
    del data
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_random_data_for_every_type():
    inputs = specs(
        x=(-1, 64),
        brain=("bfloat16", (-1, 64)),
        pixels=("uint8", (-1, 64)),
        ids=("int64", (-1, 64)),
        kinds=("int32", (-1, 64)),
        flags=("bool", (-1, 64)),
        attention_mask=("int64", (-1, 64)),
        t=("float64", ()),
    )
    data = open_dataset(None, inputs, {spec.name: (32, 64) for spec in inputs[:-1]}, index_limits={"ids": 7})
    (batch,) = data.batches(32)
    assert data.synthetic
    assert [batch.feed[spec.name].dtype.name for spec in inputs] == [spec.dtype for spec in inputs]
    ends = [(round(float(array.min()), 1), round(float(array.max()), 1)) for array in batch.feed.values()]
    assert ends[:-1] == [(-1, 1), (-1, 1), (0, 255), (0, 6), (0, 1), (0, 1), (1, 1)]


def test_random_data_is_seeded_and_bounded():
    values = rows(dataset(RandomData(9, seed=1, ranges={"x": (5, 6)})))
    assert values.shape == (9, 3) and len(np.unique(values)) == 27
    assert values.min() >= 5 and values.max() <= 6
    np.testing.assert_array_equal(values, rows(dataset(RandomData(9, seed=1, ranges={"": (5, 6)}))))
    assert values.tolist() != rows(dataset(RandomData(9, ranges={"x": (5, 6)}))).tolist()


@pytest.mark.parametrize(
    ("ranges", "spec", "message"),
    [
        ({"xx": (0, 1)}, (1, 3), "Did you mean x"),
        ({"x": (0, 300)}, ("uint8", (1, 3)), "does not suit"),
        ({"x": (2, 1)}, (1, 3), "lower first"),
        ({}, (1, -1), "--shape"),
        ({}, (1, 2**16, 2**16), "elements"),
    ],
)
def test_bad_random_data(ranges, spec, message):
    with pytest.raises(InputError, match=message):
        rows(dataset(RandomData(ranges=ranges), x=spec))
