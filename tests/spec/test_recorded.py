"""A record's settings, read back as a spec."""

from dataclasses import replace
from pathlib import Path

import pytest

import trtkit
from trtkit.core.record import Record, Target
from trtkit.debugging.dumping import like
from trtkit.spec.build import BuildSpec, built_with
from trtkit.spec.options import given

MODEL = Path("model.onnx")


def record_of(**fields):
    target = Target("rtx", "1.0", ("8.9",), None, "none")
    return Record("", "", str(MODEL), target, "FP32", settings=BuildSpec(MODEL, **fields).settings())


@pytest.mark.parametrize(("version", "samples"), [({"version": 2}, 32), ({}, 1000)])
def test_32_samples_meant_the_default_before_settings_had_a_version(version, samples):
    record = record_of(check=trtkit.Check(max_drop=0.01, check_samples=32))
    settings = {name: value for name, value in record.settings.items() if name != "version"} | version
    assert BuildSpec.recorded(replace(record, settings=settings)).check_samples == samples


def test_an_option_of_a_later_trtkit_prevents_a_repeat_but_not_reading_the_others():
    record = record_of(options=trtkit.BuilderOptions(debug_unfused=True))
    record.settings["options"]["new"] = 1
    assert BuildSpec.recorded(record) is None and built_with(record).options.debug_unfused


def test_without_settings_the_defaults_are_read():
    assert built_with(None).options == built_with(replace(record_of(), settings={})).options == trtkit.BuilderOptions()


def test_a_function_that_preprocessed_is_known_by_name_and_cannot_be_called():
    data = built_with(record_of(data=trtkit.ImageFolder("images", sorted, feed={"ratio": 2}))).data
    assert (str(data.preprocess), data.feed) == ("sorted, in Python", {"ratio": 2})
    with pytest.raises(trtkit.InputError, match="not at hand"):
        data.preprocess(None)


def test_a_default_counts_as_given_only_if_it_was_named():
    options = trtkit.BuilderOptions(device=0, tf32=False, plugins=())
    assert given(options) == {"device": 0, "tf32": False}
    assert given(replace(options, optimize=False)) == {"tf32": False, "optimize": False}


def test_like_takes_an_option_that_is_given_at_its_default(monkeypatch):
    record = record_of(options=trtkit.BuilderOptions(device=1, tf32=False, freeze={"ratio": 2}))
    monkeypatch.setattr(like, "read_record", lambda _: record)
    options = like.spec_like(Path("model.trt"), BuildSpec(MODEL, options=trtkit.BuilderOptions(device=0))).options
    assert options == trtkit.BuilderOptions(tf32=False, freeze={"ratio": 2})
