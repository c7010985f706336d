import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtkit import InputError
from trtkit.calibrators.cache import TextCache, parse, read, render

HEADER = "TRT-8600-EntropyCalibration2"
TEXT = f"{HEADER}\ninput:0: 3f800000\n(Unnamed Layer* 126) [Constant]_output: 3e000000\ndead: 0\n"
CACHE = TextCache(HEADER, {"input:0": 127, "(Unnamed Layer* 126) [Constant]_output": 127 / 8, "dead": 0})

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
names = st.text(min_size=1).filter(lambda name: name == name.strip() and not {"\n", "\r"} & set(name))
ranges = st.floats(2.0**-90, 2.0**100, width=32).map(lambda scale: 127 * scale)
caches = st.dictionaries(names, ranges, min_size=1, max_size=5).map(lambda entries: TextCache(HEADER, entries))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", " \r\n\r\n"])
def test_reading(tmp_path, encoding, newline):
    (tmp_path / "a.cache").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read(tmp_path / "a.cache") == CACHE


def test_tensorrts_own_cache_is_written_back_unchanged(shared):
    path = shared / "tensorrt-8.6" / "resnet50.entropy2.cache"
    assert render(read(path)) == path.read_text()


def test_an_infinite_range_is_left_out(caplog):
    assert parse(TEXT + "mask: 7f800000\n", "a") == CACHE
    assert "infinite range for mask" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        (HEADER, "no tensors"),
        ("<html>", "line 1: a calibration cache starts like"),
        ("input 2.64\nrelu 6.0\n", "line 1: .*onnxruntime"),
        (TEXT + "a: 3f80", "line 5: .*cut short"),
        (TEXT + "/layer1/con", "line 5: .*cut short"),
        (TEXT + "a: 0.0123", "line 5: .*hex"),
        (TEXT + "a: 7fc00000", "line 5: .*nan"),
        (TEXT + "a: bf800000", "line 5: .*-1"),
        (TEXT + "dead: 3f800000", "line 5: .*second"),
    ],
)
def test_bad_caches(text, message):
    with pytest.raises(InputError, match=message):
        parse(text, "a.cache")


@pytest.mark.parametrize("entries", [{"a\nb: 3f800000": 1}, {"a": float("nan")}, {"a": 1e300}])
def test_what_the_format_cannot_hold_is_refused(entries):
    with pytest.raises(InputError, match="cannot hold"):
        render(TextCache(HEADER, entries))


@quick
@given(caches)
def test_round_trip(cache):
    assert parse(render(cache), "a") == cache


@quick
@given(st.lists(ranges, min_size=1, max_size=4), st.integers(1, 60))
def test_a_cut_never_changes_a_range(limits, cut):
    whole = {f"tensor{index}": limit for index, limit in enumerate(limits)}
    try:
        kept = parse(render(TextCache(HEADER, whole))[:-cut], "a").ranges
    except InputError as error:
        assert "Delete it" in str(error) or "Check the path" in str(error)
    else:
        assert kept.items() <= whole.items()


@quick
@given(st.integers(0, len(TEXT)), st.text(max_size=12) | st.text("0123456789abcdef: \n", max_size=12))
def test_damage_gives_an_input_error_or_usable_ranges(position, junk):
    try:
        cache = parse(TEXT[:position] + junk + TEXT[position:], "a.cache")
    except InputError as error:
        assert "a.cache" in str(error)
    else:
        assert parse(render(cache), "again") == cache
