"""Texts with their labels, from the file to the figure."""

import json
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from trtkit.core import files
from trtkit.core.serialization import digest_of
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.data.fingerprints import fingerprint
from trtkit.data.text.pairs import Pairs
from trtkit.data.text.reading import read_texts
from trtkit.pipeline.preflight.samples import without_copies

pytest.importorskip("tokenizers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", *"abcdefghij"]
TEXTS = [f"a {'bad' if index % 2 else 'good'} one, {letter}" for index, letter in enumerate("abcdefghij")]
TRUE = [1, 0, 1, 0, 1, 0, 1, 0, 0, 1]  # the model gets the last two wrong


@pytest.fixture(autouse=True)
def _vocabulary(workdir):
    Path("vocab.txt").write_text("\n".join(WORDS) + "\n")


def summing(table, output):
    """A model that adds up its tokens' rows of the table."""
    width = table.shape[1]
    text = f"""(int64[B, L] input_ids, int64[B, L] attention_mask) => (float[B, {width}] {output}) {{
        e = Gather (table, input_ids)  h = MatMul (e, w)  {output} = ReduceSum <keepdims = 0> (h, axis)
    }}"""
    weights = {"table": table.astype(np.float32), "w": np.eye(width, dtype=np.float32), "axis": np.array([1])}
    return models.save(models.model(text, **weights), "model.onnx")


def classifier():
    table = np.zeros((len(WORDS), 2))
    table[WORDS.index("good"), 1] = table[WORDS.index("bad"), 0] = 1
    return summing(table, "logits")


def lines(row, head=""):
    words = ("negative", "positive")
    rows = (row.format(text=t, n=n, word=words[n], id=id) for id, (t, n) in enumerate(zip(TEXTS, TRUE, strict=True)))
    return head + "".join(f"{each}\n" for each in rows)


def evaluate(model, name, content, labels=None, samples=None, **task):
    Path(name).write_text(content, "utf-8")
    data = trtkit.TextFile(name, "vocab.txt", samples)
    return trtkit.evaluate(model, data=data, task=trtkit.TaskOptions(labels=labels or name, **task))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.tsv", lines("{text}\t{n}")),
        ("t.tsv", lines("{word}\t{text}")),
        ("t.txt", lines("{text}\t{word}", "Satz\tStimmung\n")),
        ("t.txt", lines("{text}|{n}")),
        ("t.csv", lines('"{text}",{word}')),
        ("t.csv", lines('{word},"{text}",,,', "v1,v2,,,\n")),
        ("t.csv", lines('{id},"{text}",{n}.0', ",text,label\n")),
        ("t.csv", lines('r{id},"{text}",{word}')),
        ("t.csv", lines("{text};{word}", "Reviews of May;\n\nReview;Sentiment\n")),
        ("t.csv", lines("{id};{text};{n}", "Key;Input;Output\nid;sentence;label\n")),
        ("t.csv", lines("Ann Lee{id};{text};{word}", "author;text;label\n")),
        ("t.csv", lines('"{text}",{word}', "text,label\n") + "text,label\n"),
        ("t.jsonl", lines('{{"label": {n}, "label_text": "{word}", "text": "{text}", "meta": {{"a": {id}}}}}')),
        ("t.jsonl", lines('["{text}", "{word}"]')),
        ("t.json", lines('{{"idx": {id}, "sentence": "{text}", "label": "{word}"}}')),
        ("t.json", json.dumps([{"text": t, "label": bool(n)} for t, n in zip(TEXTS, TRUE, strict=True)], indent=1)),
        ("t.jsonl", json.dumps([{"text": t, "label": n} for t, n in zip(TEXTS, TRUE, strict=True)])),
        ("t.tsv", lines("{text}\t{n}").replace("\t1", "\t2").replace("\t0", "\t1")),
    ],
)
def test_a_table_holds_both_texts_and_labels(name, content):
    result = evaluate(classifier(), name, content)
    assert list(read_texts(Path(name)).rows.values()) == [[text] for text in TEXTS]
    assert result.metrics["top1"].value == 0.8


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("y.txt", lines("{n}")),
        ("y.csv", lines("{word}", "label\n")),
        ("y.json", json.dumps(TRUE)),
        ("y.tsv", "".join(reversed(lines("{text}\t{word}").splitlines(True)))),
    ],
)
def test_labels_in_another_file_go_by_text_or_by_order(name, content):
    Path(name).write_text(content)
    assert evaluate(classifier(), "t.txt", lines("{text}"), name).metrics["top1"].value == 0.8


def test_a_text_with_no_label_is_left_out(caplog):
    result = evaluate(classifier(), "t.tsv", lines("{text}\t{word}").replace("j\tpositive", "j\tn/a"))
    assert result.metrics["top1"].value == pytest.approx(8 / 9) and "no label in line 10" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "labels", "cause"),
    [
        ("t.txt", lines("{text}"), None, "one text on each line, and no labels"),
        ("t.tsv", lines("{text}\t{text}"), None, "two columns of text, and no labels"),
        ("t.tsv", lines("{text}\t{n}").replace("a\t1", "a\tabout 1"), None, "line 1: the class 'about 1'"),
        ("t.tsv", lines("{text}\t{n}.5"), None, "line 1: .* give --task rank"),
        ("t.jsonl", lines('{{"text": "{text}", "label": {n}}}') + '{"text": ', None, "line 11, is not valid JSON"),
        ("t.txt", lines("{text}"), "1\n0\n", "has 2 rows, and none has any of the 10 texts"),
        ("t.txt", lines("{text}"), lines("not {text}\t{n}"), "none has any of the 10 texts"),
    ],
)
def test_labels_that_cannot_be_read_are_explained(name, content, labels, cause):
    Path("y.tsv").write_text(labels or "")
    with pytest.raises(trtkit.InputError, match=cause):
        evaluate(classifier(), name, content, labels and "y.tsv")


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("p.tsv", lines("a cat\t{text}"), ["a cat", TEXTS[0]]),
        ("p.tsv", lines("cat\t{text}\t{n}"), ["cat", TEXTS[0]]),
        ("p.tsv", lines("{text}\tno {text}\t{word}"), [TEXTS[0], f"no {TEXTS[0]}"]),
        ("p.tsv", lines("{text}\tc d e f g {id}", "source\ttarget\n"), [TEXTS[0], "c d e f g 0"]),
        ("p.tsv", lines("news\t{n}\t{text}\tb{id}", "genre\tscore\tsentence1\tsentence2\n"), [TEXTS[0], "b0"]),
        ("p.jsonl", lines('{{"passage": "{text}", "query": "cat"}}'), ["cat", TEXTS[0]]),
        ("p.jsonl", lines('"{text}"'), [TEXTS[0]]),
        ("p.csv", lines('"{text}"', "text\n"), [TEXTS[0]]),
    ],
)
def test_texts_are_not_taken_for_labels(name, content, first):
    Path(name).write_text(content)
    rows = list(read_texts(Path(name)).rows.values())
    assert (rows[0], len(rows)) == (first, len(TEXTS))


# The second text shares fewer words with the first as the score falls. The last two scores are swapped.
SCORED = "".join(
    f"a b c d e,{second},{score}\n"
    for second, score in [("a b c d e", 5), ("a b c d j", 4.5), ("a b c i j", 3), ("a b h i j", 1), ("a g h i j", 2)]
)
SPEARMAN = 1 - 6 * 2 / (5 * 24)


def embedder():
    table = np.eye(len(WORDS))
    table[:4] = 0
    return summing(table, "sentence_embedding")


def test_an_embedder_reads_a_pair_apart():
    result = evaluate(embedder(), "p.csv", SCORED)
    assert result.samples == 10 and "5 pairs, read apart" in result.data
    assert result.metrics["spearman"].value == pytest.approx(SPEARMAN)
    np.save("y.npy", [5, 4, 3, 2, 1])
    assert evaluate(embedder(), "p.csv", SCORED, "y.npy").metrics["spearman"].value == pytest.approx(1)


@pytest.mark.parametrize("content", [SCORED, SCORED.replace(",", ";").replace(".", ",")])
def test_a_reranker_reads_a_pair_together(content):
    table = np.array([[word in "abcde"] for word in WORDS])
    result = evaluate(summing(table, "logits"), "p.csv", content)
    assert result.samples == 5 and result.metrics["spearman"].value == pytest.approx(SPEARMAN)


@pytest.mark.parametrize(
    ("outputs", "task", "expected"),
    [
        ({"last_hidden_state": (-1, -1, -1)}, {}, Pairs.APART_IF_SCORED),
        ({"y": (-1, 384)}, {"labels": "y.npy"}, Pairs.APART),
        ({"y": (-1, 3)}, {"labels": "y.npy"}, Pairs.TOGETHER),
        ({"y": (-1, 3)}, {"tasks": "embed"}, Pairs.APART),
        ({"logits": (-1, 64), "pooled": (-1, 64)}, {}, Pairs.TOGETHER),
        ({"y": (-1, 64)}, {"tasks": "classify"}, Pairs.TOGETHER),
    ],
)
def test_the_task_and_then_the_outputs_say_how_pairs_are_read(outputs, task, expected):
    assert Pairs.of(outputs, trtkit.TaskOptions(**task)) is expected


@pytest.mark.parametrize("batch", [-1, 3])
def test_no_draw_parts_a_pair(batch):
    Path("p.tsv").write_text(lines("{text}\t{text} b\t{id}.5"))
    source, inputs = trtkit.TextFile("p.tsv", "vocab.txt", 12), [TensorSpec("input_ids", "int64", (batch, 12))]
    data = open_dataset(source, inputs, {}, pairs=Pairs.APART_IF_SCORED)
    for part in (data, *data.split(5, seed=1), without_copies(data, data.subset([0]))):
        indices = [index for each in part.batches(4) for index in each.indices]
        assert indices and {index ^ 1 for index in indices} == set(indices)


def test_validation_texts_judge_and_never_calibrate(cli):
    Path("train.txt").write_text("".join(f"{letter} good {letter}\n{letter} bad\n" for letter in "abcdefgh"))
    Path("val.tsv").write_text(lines("{text}\t{word}"))
    common = ("--tokenizer", "vocab.txt", "--shape", "input_ids:1x1..2x4..2x12", "--labels", "val.tsv", "--json")
    done = cli("quantize", classifier(), "-o", "q.onnx", "--text", "train.txt", "--val-text", "val.tsv", *common)
    accuracy = done.json["result"]["accuracy"]
    assert (accuracy["samples"], accuracy["held_out"], accuracy["metrics"]["top1"]["reference"]) == (10, True, 0.8)


def test_validation_texts_in_a_config_need_no_others():
    Path("project").mkdir()
    Path("project/val.tsv").write_text(lines("{text}\t{n}"))
    Path("project/trtkit.toml").write_text(
        f'[defaults]\nval-data = "other.npy"\n[builds.a]\nmodel = "../{Path(classifier()).name}"\nfp16 = true\n'
        'val-text = "val.tsv"\nlabels = "val.tsv"\ntokenizer = "../vocab.txt"\nshape = "input_ids:1x12"\n'
    )
    assert trtkit.build_config("project/trtkit.toml")["a"].record.accuracy.metrics["top1"].value == 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Text needs --tokenizer"), (["--val-data", "b"], "--val-data and --val-text are both given")],
)
def test_validation_texts_go_with_a_tokenizer_alone(cli, arguments, message):
    models.save(models.cnn(), Path("model.onnx"))
    assert message in cli.refusal("build", "model.onnx", "--val-text", "a", *arguments)


@pytest.mark.parametrize(("row", "stale"), [("{text}", False), ("{text}\t{n}", False), ("{text}\t{word}", True)])
def test_what_0_2_made_of_word_labels_is_stale_and_the_rest_is_not(row, stale):
    Path("t.tsv").write_text(lines(row))
    data = trtkit.TextFile("t.tsv", "vocab.txt")
    released = digest_of(["TextFile", data.samples, data.seed, [files.digest("t.tsv"), files.digest("vocab.txt")]])
    assert (fingerprint(data) != released) == stale


def test_a_spreadsheets_total_is_no_sample():
    result = evaluate(classifier(), "t.csv", lines('"{text}",{n}', "text,label\n") + "Total,5\n")
    assert result.samples == len(TEXTS) and result.metrics["top1"].value == 0.8


@pytest.mark.parametrize(("shape", "top1"), [("1x2..2x4..2x16", 1), ("2x4", 0.5)])
def test_a_long_text_is_cut_only_at_the_largest_size(shape, top1):
    Path("t.tsv").write_text("a b c d e good\t1\na b c d e bad\t0\nf g h i j good\t1\nf g h i j bad\t0\n")
    data, task = trtkit.TextFile("t.tsv", "vocab.txt"), trtkit.TaskOptions(labels="t.tsv")
    result = trtkit.evaluate(classifier(), data=data, task=task, shapes=[f"input_ids:{shape}"])
    assert result.metrics["top1"].value == top1
