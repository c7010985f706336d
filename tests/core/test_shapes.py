import logging
import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trtkit import DebugWriter, InputError
from trtkit.commands.build_options import parse_size
from trtkit.core.shapes import ShapeRange, TensorSpec, parse_shape, resolve_profiles

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

IMAGE = TensorSpec("image", "float32", (-1, 3, 16, 16))
SCALE = TensorSpec("scale:0", "float32", (-1, 2))
TOKENS = TensorSpec("tokens", "int64", (-1, -1))
TABLE = TensorSpec("table", "float32", (7, 5))

names = st.text(min_size=1).filter(lambda name: name == name.strip().strip("'\""))
axes = st.lists(st.lists(st.integers(1, 200), min_size=3, max_size=3).map(sorted), min_size=1, max_size=4)
ranges = axes.map(lambda each: ShapeRange(*zip(*each, strict=True)))


def resolved(inputs, shapes):
    return [{name: str(each) for name, each in profile.items()} for profile in resolve_profiles(inputs, shapes)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("input:1x3x8", "input"),
        ("input:0:1x3x8", "input:0"),
        ("'input:0':1x3x8", "input:0"),
        ("/m.0/a..b:1X3X8", "/m.0/a..b"),
        (" input : (1, 3, 8) ", "input"),
        ("input:[1,3,8]", "input"),
        ("input:1\N{MULTIPLICATION SIGN}3\N{MULTIPLICATION SIGN}8", "input"),
        ("1x3x8", ""),
    ],
)
def test_spellings(text, name):
    assert parse_shape(text) == (name, ShapeRange((1, 3, 8), (1, 3, 8), (1, 3, 8)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x:", "should look like"),
        ("x:1xNx3", "should look like"),
        ("x:-1x3", "should look like"),
        ("x:1.5x3", "should look like"),
        ("x:1x3..4x3", "one shape, or three"),
        ("x:4x3..2x3..8x3", "MIN <= OPT <= MAX"),
        ("x:1..2x3..4x3", "one rank"),
        ("x:0x3", "is empty"),
        ("x:100000x100000", "elements"),
    ],
)
def test_bad_shapes(text, message):
    with pytest.raises(InputError, match=message):
        parse_shape(text)


def test_the_minimum_may_be_empty():
    assert parse_shape("x:0x4..1x4..9x4")[1].min == (0, 4)


@seeded
@given(names, ranges)
def test_what_is_printed_parses_back(name, shapes):
    assert parse_shape(f"{name}:{shapes}") == (name, shapes)


@seeded
@given(st.text() | st.text("0123x.:,- ()", max_size=30), ranges, st.integers(0, 30))
@example("9" * 5000, ShapeRange((1,), (1,), (1,)), 2)
def test_any_text_is_a_sound_range_or_an_input_error(junk, shapes, position):
    good = f"x:{shapes}"
    for text in (junk, good[:position] + junk + good[position:], good[:position]):
        with suppress(InputError):
            _, found = parse_shape(text)
            assert all(found.holds(end) for end in (found.min, found.opt, found.max))
            assert min(found.opt) > 0


def test_a_dynamic_batch_defaults_to_one_with_a_note(caplog):
    with caplog.at_level(logging.INFO, "trtkit"):
        assert resolved([IMAGE, TABLE], []) == [{"image": "1x3x16x16", "table": "7x5"}]
    assert ["'image' has a dynamic batch, set to 1" in message for message in caplog.messages] == [True]


def test_a_batch_that_is_not_given_follows_one_that_is():
    assert resolved(
        [TABLE, SCALE, IMAGE], ["table:7x5", "image:2x3x16x16", "image:1x3x16x16..4x3x16x16..8x3x16x16"]
    ) == [
        {"table": "7x5", "scale:0": "2x2", "image": "2x3x16x16"},
        {"table": "7x5", "scale:0": "1x2..4x2..8x2", "image": "1x3x16x16..4x3x16x16..8x3x16x16"},
    ]


def test_an_input_given_once_is_the_same_in_every_profile():
    assert resolved([TOKENS, SCALE], ["tokens:1x8", "scale:0:5x2", "tokens:2x9"]) == [
        {"tokens": "1x8", "scale:0": "5x2"},
        {"tokens": "2x9", "scale:0": "5x2"},
    ]


@pytest.mark.parametrize("shapes", ["2x8", ["tokens:2x8"], {"tokens": (2, 8)}, {"tokens": "2x8"}])
def test_the_forms_that_the_library_takes(shapes):
    assert resolved([TOKENS], shapes) == [{"tokens": "2x8"}]


@pytest.mark.parametrize(
    ("inputs", "shapes", "message"),
    [
        ([TOKENS], [], "--shape tokens:NxN"),
        ([IMAGE], ["imgae:1x3x16x16"], "Did you mean image"),
        ([IMAGE, SCALE], ["1x3x16x16"], "names no input"),
        ([IMAGE], ["image:1x3x32x32"], "Only dynamic dimensions"),
        ([IMAGE], ["image:3x16x16"], "does not fit"),
        ([TOKENS, SCALE], [*["tokens:1x8"] * 3, *["scale:0:1x2"] * 2], "2 shapes for 3 profiles"),
    ],
)
def test_shapes_that_do_not_suit_the_model(inputs, shapes, message):
    with pytest.raises(InputError, match=message):
        resolve_profiles(inputs, shapes)


def test_sizes():
    sizes = {"512": 512 << 20, "2G": 2 << 30, "1.5 GiB": 3 << 29, "64kb": 64 << 10, "100B": 100}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "lots", "-1G", "2T", "9" * 400):
        with pytest.raises(InputError, match="not a size"):
            parse_size(text)


@settings(seeded, max_examples=30)
@given(st.lists(st.text() | st.text("aA./\\_: ", max_size=4) | st.text("ab", min_size=260), min_size=1, max_size=6))
def test_any_tensor_names_get_safe_files_of_their_own(tmp_path_factory, tensors):
    parent = tmp_path_factory.mktemp("names")
    with DebugWriter(parent / "dump") as writer:
        for index, name in enumerate(tensors):
            writer.write(name, np.float32([index]))
    paths = sorted(parent.rglob("*.npy"))
    assert [np.load(path)[0] for path in paths] == list(range(len(tensors)))
    assert len({path.name.lower() for path in paths}) == len(tensors)
    assert all(path.parent == parent / "dump" and re.fullmatch(r"[\w.-]{1,200}", path.name) for path in paths)
