"""Saved profiles, exports and reports."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

import trtkit
from tests.support.machine import H100
from tests.support.recordings import recording, replaying

HOSTILE = [
    '=SUM(A1), "x"',
    "</td><script>document.title='ran'</script><img src=x>",
    "[red]a\\|b[/red] `c` **d** [e](f) :smile: \x1b[2J\n# g",
]


@pytest.fixture
def measured(machine, tmp_path):
    engine = replaying(machine.install("8.6", gpu=H100), tmp_path / "model.trt")
    return trtkit.profile(engine.path, timing=trtkit.Timing(iterations=20, warmup=1, transfers=True))


def export(profile, folder, kind):
    trtkit.export_profile(profile, folder / f"{kind}.out", kind)
    return folder / f"{kind}.out"


def trtexec_file(path, times, count=10):
    rows = [
        {"name": name, "timeMs": ms * count, "averageMs": ms, "medianMs": ms, "percentage": 0} for name, ms in times
    ]
    path.write_text(json.dumps([{"count": count}, *rows]))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_profile_opens_as_it_was(measured, tmp_path, encoding):
    path = export(measured, tmp_path, "json")
    path.write_bytes(f" {path.read_text()}".replace("\n", " \r\n").encode(encoding))
    assert trtkit.profile(path) == replace(measured, name=path.name)


def test_trtexec_layouts(measured, tmp_path):
    layers, times = (export(measured, tmp_path, f"trtexec-{kind}") for kind in ("profile", "times"))
    count, *rows = json.loads(layers.read_text())
    assert count == {"count": 20}
    assert {tuple(row) for row in rows} == {("name", "timeMs", "averageMs", "medianMs", "percentage")}
    assert sum(row["percentage"] for row in rows) == pytest.approx(100)
    queries = json.loads(times.read_text())
    keys = "startEnq endEnq startH2d endH2d startCompute endCompute startD2h endD2h h2d compute d2h latency"
    assert [list(query) for query in queries] == [[f"{key}Ms" for key in keys.split()]] * 20
    assert all(q["endH2dMs"] <= q["startComputeMs"] < q["endComputeMs"] <= q["startD2hMs"] for q in queries)
    reopened = trtkit.profile([layers, times])
    assert reopened.latency.median_ms == pytest.approx(measured.latency.median_ms, abs=1e-5)
    assert reopened.latency.queries_per_second == pytest.approx(measured.latency.queries_per_second, rel=1e-5)
    assert [row.share for row in reopened.layers] == pytest.approx([row.share for row in measured.layers])


def test_trace(measured, tmp_path):
    spans = [e for e in json.loads(export(measured, tmp_path, "trace").read_text())["traceEvents"] if e["ph"] == "X"]
    layers = [span for span in spans if span["tid"] == 1]
    assert [span["name"] for span in layers] == [layer.name for layer in measured.layers]
    assert layers[-1]["ts"] + layers[-1]["dur"] == pytest.approx(1e3 * measured.total.mean_ms)
    assert sum(span["name"] == "compute" for span in spans) == 20


def test_trtexec_files_open_join_merge_and_gate(measured, cli, tmp_path):
    recorded = recording("resnet50.explicit")
    (tmp_path / "layers.json").write_text(json.dumps(recorded["inspector"]))
    fast = trtexec_file(tmp_path / "fast.json", recorded["times"])
    slow = trtexec_file(tmp_path / "slow.json", [(name, 2 * ms) for name, ms in recorded["times"]], count=30)
    assert "INT8" in cli("profile", fast, "--layer-info", tmp_path / "layers.json", "--group-by", "precision").out
    cli.ok("profile", fast, "--baseline", slow, "--max-slowdown", 0)
    both = cli("profile", slow, fast, "--baseline", fast, "--max-slowdown", 99)
    assert both.code == 3 and "+100.0%" in both.out and "passed" in both.out
    assert cli("profile", export(measured, tmp_path, "json"), "--baseline", slow, "--max-slowdown", 5).code == 2
    merged = trtkit.profile([fast, slow])
    assert (merged.iterations, merged.layers[0].mean_ms) == (40, pytest.approx(1.75 * recorded["times"][0][1]))


def test_the_gap_between_merged_runs_counts_as_noise(measured):
    slower = {name: 2 * getattr(measured.latency, name) for name in ("median_ms", "median_low_ms", "median_high_ms")}
    merged = trtkit.profile([measured, replace(measured, latency=replace(measured.latency, **slower))]).latency
    assert merged.queries == 40
    assert merged.median_high_ms == pytest.approx(2 * merged.median_low_ms)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda saved: saved | {"version": 2}, "later trtkit"),
        (lambda saved: saved | {"format": "trtkit.record"}, "record of a build"),
        (lambda saved: saved | {"latency": saved["latency"] | {"median_ms": "nan"}}, "median_ms cannot be nan"),
        (lambda saved: saved | {"latency": saved["latency"] | {"median_low_ms": 99}}, "outside its own bounds"),
        (lambda saved: saved | {"latency": None, "layers": []}, "no times"),
        (lambda saved: saved | {"total": None}, "no iterations"),
        (lambda saved: saved | {"layers": [saved["layers"][0] | {"nodes": [1]}]}, "is damaged"),
        (lambda saved: saved | {"layers": [saved["layers"][0] | {"invocations": None}]}, "is damaged"),
        (lambda saved: saved | {"setup": saved["setup"] | {"streams": "two"}}, "is damaged"),
        (lambda _: {"Layers": []}, "--layer-info"),
        (lambda _: [], "not a profile"),
        (lambda _: [{"count": 0}], "no iterations"),
        (lambda _: [{"count": 1}, {"name": "a"}], "lacks 'timeMs'"),
    ],
)
def test_a_damaged_baseline_is_exit_2(measured, cli, tmp_path, damage, words):
    good = export(measured, tmp_path, "json")
    (tmp_path / "bad.json").write_text(json.dumps(damage(json.loads(good.read_text()))))
    assert words in cli.refusal("profile", good, "--baseline", tmp_path / "bad.json", "--max-slowdown", 5)


def test_a_saved_profile_cannot_be_timed_again(measured, cli, tmp_path):
    saved = export(measured, tmp_path, "json")
    assert "cannot change a saved profile" in cli("profile", saved, "--streams", 2).err
    assert cli("profile", saved, "--export-times", tmp_path / "times.json").code == 2


@pytest.mark.parametrize("width", [60, 80, 160])
def test_the_table_fits_the_terminal(measured, cli, tmp_path, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    lines = cli("profile", export(measured, tmp_path, "json"), "--top", 3).out.splitlines()
    assert max(map(len, lines)) <= width
    stem = next(line for line in lines if line.startswith("/conv1/Conv"))
    assert "INT8" in stem and "0.0466" in stem and ("CaskConvActPool" in stem) == (width == 160)
    assert any(line.startswith(f"{len(measured.layers) - 3} more") for line in lines)


def test_names_stay_text(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    path = trtexec_file(tmp_path / "hostile.json", [(name, 1) for name in HOSTILE])
    shown = [name.replace("\x1b", "\\x1b").replace("\n", "\\n") for name in HOSTILE]
    out = cli("profile", path, "--baseline", path).out
    assert all(name in out for name in shown) and "\x1b" not in out
    profile = trtkit.profile(path, baseline=path)
    with export(profile, tmp_path, "csv").open(newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [f"'{HOSTILE[0]}", *HOSTILE[1:]]
    rendered = MarkdownIt().enable("table").render(export(profile, tmp_path, "markdown").read_text())
    assert set(shown) <= {html.unescape(text) for text in re.findall("<td>([^<]*)</td>", rendered)}
    page = export(profile, tmp_path, "html").read_text()
    assert all(html.escape(name) in page for name in shown)
    assert page.count("<script") == 1 and "<img" not in page


DRIVER = """<iframe src="html.html"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, table = page.querySelector("table.layers");
  const read = (column) => Array.from(table.tBodies[0].rows, (row) => row.cells[column].textContent);
  const click = (column) => (table.tHead.querySelectorAll("button")[column].click(), read(column));
  const seen = {before: read(0), down: click(0), up: click(0), text: click(2), title: page.title};
  seen.last = table.rows[table.rows.length - 1].cells[1].textContent;
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def test_a_browser_sorts_the_table(measured, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not installed")
    layers = (replace(measured.layers[0], name=HOSTILE[1]), *measured.layers[1:])
    trtkit.export_profile(replace(measured, layers=layers), tmp_path / "html.html", "html")
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    dom = subprocess.run([*command, (tmp_path / "driver.html").as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom.stdout)[1]))
    places = [str(place) for place in range(1, len(layers) + 1)]
    assert seen["before"] != places and (seen["down"], seen["up"]) == (places[::-1], places)
    assert list(dict.fromkeys(seen["text"])) == ["FP16", "FP32", "INT8", "reformat"]
    assert (seen["title"], seen["last"]) == ("Profile of model.trt", "Total")
