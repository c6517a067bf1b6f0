import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from autotune.errors import InputError
from autotune.workload.data import frames, lines, load_data, stream_data
from autotune.workload.data.rows import Wanted
from autotune.workload.labels import class_indices

TEXT, NUMBERS = Wanted(text=True), Wanted(arguments=["x"])


def read(folder, content, wanted=TEXT, name="data.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data(str(folder / name), wanted)


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"good, really",1\nNA,0\n',
        '\ufeff Text , LABEL \r\n"good, really",1\r\n\r\nNA,0\r\n,\r\n',
        "text;label\ngood, really;1\nNA;0",
        "sep=;\nlabel;text\n1;good, really\n0;NA\n",
        "My reviews\n\ntext\tlabel\ngood, really\t1\nNA\t0\n",
        'Reviews,,\n,text,label\n0,"good, really",1\n1,NA,0\n',
        'text,label,,\n"good, really",1.0,,\nNA,0.0,,\n',
        'id, text, label\n7, "good, really", TRUE\n8, NA, FALSE\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    rows = read(tmp_path, content)
    assert (rows.texts, rows.labels) == (["good, really", "NA"], [1, 0])


cells = st.text('ab ,;"\t\n|é', min_size=0, max_size=8).map(lambda text: f"w{text}x")


@given(st.lists(cells, min_size=1, max_size=8), st.sampled_from(",;\t"), st.booleans())
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, texts, separator, label_first):
    order = slice(None, None, -1 if label_first else 1)
    buffer = io.StringIO()
    table = [("text", "label"), *((text, at % 2) for at, text in enumerate(texts))]
    csv.writer(buffer, delimiter=separator).writerows(row[order] for row in table)
    rows = read(tmp_path_factory.mktemp("csv"), buffer.getvalue())
    assert (rows.texts, rows.labels) == (texts, [at % 2 for at in range(len(texts))])


def test_quotes_in_unquoted_files_do_not_join_rows(tmp_path):
    rows = read(tmp_path, 'sentence\tlabel\n"opens\t1\nplain\t0\ncloses"\t1\n', name="a.tsv")
    assert rows.texts == ['"opens', "plain", 'closes"']
    assert read(tmp_path, 'text\n"Hi," he said\na, b\nc, d\n').texts == [
        '"Hi," he said',
        "a, b",
        "c, d",
    ]


def test_json_lines_and_parquet(tmp_path):
    table = pd.DataFrame({"id": [5, 6], "text": ["a", "null"], "label": ["pos", "neg"]})
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        rows = load_data(str(tmp_path / name), TEXT)
        assert (rows.texts, rows.labels) == (["a", "null"], ["pos", "neg"])


def test_decimal_commas(tmp_path):
    rows = read(tmp_path, "a;b;label\n0,5;2;x\n1,250;-3;y\n", NUMBERS)
    assert rows.arrays["features"].tolist() == [[0.5, 2], [1.25, -3]]


@pytest.mark.parametrize(
    ("content", "wanted", "message"),
    [
        ("", TEXT, "no rows"),
        ("text,label\n", TEXT, "no rows"),
        ("text,label\ncafé,1\n".encode("latin-1"), TEXT, "not UTF-8"),
        ("text,label\na,1\nb, c,0\n", TEXT, "line 3: 3 fields"),
        ('text,label\n"a,1\nb,0\n', TEXT, "line 2: a quote"),
        ("text,label\na,1\nb,\n", TEXT, "line 3, column `label`: no label"),
        ("title,body,label\na,b,1\n", TEXT, "Set `inputs:`"),
        ("text,label\n,1\n,0\n", TEXT, "holds no text"),
        ("text,text\na,b\n", TEXT, "two columns"),
        ("text,y\na,1\n", Wanted(text=True, labels=["z"], label_required=True), "has no `z`"),
        ("a;b\n1,234;1\n2,500;2\n", NUMBERS, "line 2, column `a`: '1,234' is not a clear number"),
        ("a,b\n1,\n", NUMBERS, "missing"),
        ("1.5,2\n3,4\n", NUMBERS, "header"),
        ("image,label\ngone.png,1\n", NUMBERS, "line 2.*no image 'gone.png'"),
    ],
)
def test_unclear_tables_name_the_cause(tmp_path, content, wanted, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, wanted)


@settings(max_examples=10)
@given(st.integers(1, 60), st.integers(300, 3000))
def test_a_large_table_is_streamed_whole_and_sampled_evenly(tmp_path_factory, most, chunk_bytes):
    file = tmp_path_factory.mktemp("large") / "sorted.csv"
    file.write_text("x;label\n" + "".join(f"{row},5;{row // 50}\n" for row in range(100)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "CHUNK_BYTES", chunk_bytes)
        patch.setattr(frames, "SAMPLE_ROWS", most)
        sample, pieces = load_data(str(file), NUMBERS), list(stream_data(file, NUMBERS))
    assert np.vstack([each.arrays["features"] for each in pieces]).ravel().tolist() == [
        e + 0.5 for e in range(100)
    ]
    values = sample.arrays["features"].ravel()
    assert (len(set(values)), sample.total, sample.labels) == (most, 100, list(values // 50))
    assert most < 20 or 0.25 < np.mean(sample.labels) < 0.75


@pytest.mark.parametrize("size", [5 * 10**9, 2 * 10**11])
def test_an_oversize_line_or_file_is_refused_unread(tmp_path, size):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(size)
    with pytest.raises(InputError, match="over the limit"):
        load_data(str(tmp_path / "huge.csv"), TEXT)


def test_image_folders(tmp_path):
    for name, mode in (("cat/a.PNG", "RGBA"), ("dog/b.jpg", "CMYK"), ("dog/.c.png", "L")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, (4, 2)).save(tmp_path / name)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("L", (2, 4)).save(tmp_path / "dog/turned.jpg", exif=turned)
    (tmp_path / "notes.txt").touch()
    rows = load_data(str(tmp_path), NUMBERS)
    assert rows.labels == ["cat", "dog", "dog"]
    assert rows.take(range(3), np.asarray)["image"].shape == (3, 2, 4, 3)
    (tmp_path / "cat/a.PNG").write_text("not an image")
    with pytest.raises(InputError, match=r"a\.PNG"):
        rows.take([0], np.asarray)


@pytest.mark.parametrize(
    "expression",
    [
        "TensorDataset(x, y)",
        "DataLoader(TensorDataset(x, y), batch_size=4, shuffle=True, drop_last=True)",
        "DataLoader([{'x': a, 'labels': b} for a, b in zip(x, y)], batch_size=3)",
        "zip(x, y)",
    ],
)
def test_python_datasets_keep_each_row_with_its_label(tmp_path, expression):
    (tmp_path / "rows.py").write_text(
        "import torch\nfrom torch.utils.data import *\n"
        "y = torch.arange(10)\nx = y[:, None] * torch.ones(10, 2)\n"
        f"def data(): return {expression}\n"
    )
    rows = load_data(f"{tmp_path}/rows.py:data", NUMBERS)
    assert rows.arrays["x"][:, 0].tolist() == [int(label) for label in rows.labels]
    assert sorted(map(int, rows.labels)) == list(range(10))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((3, 2)), "y": np.ones(3)}, "Set `label:` or `inputs:`"),
        ({"x": np.ones((3, 2)), "label": np.ones(2)}, "numbers of rows differ"),
        ({"x": np.array([{}], dtype=object)}, "allow_pickle"),
        ({"x": np.ones((0, 2))}, "no rows"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path / "a.npz"), NUMBERS)


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["neg", "Pos "], [["POS"], ["NEG"]], [1, 0]),
        ([1.0, 0.0], [["POS"], ["NEG"]], [1, 0]),
        ([5, 1], [["1"], ["5"]], [1, 0]),
        (["dog", "cat", "DOG"], [["LABEL_0"], ["LABEL_1"]], [1, 0, 1]),
        (np.array([[0, 1], [1, 0]]), [], [1, 0]),
    ],
)
def test_labels_match_the_models_classes(labels, names, expected):
    assert class_indices(labels, names, 2).tolist() == expected


@pytest.mark.parametrize(
    ("labels", "names"),
    [([1, 2], []), ([-1, 1], []), ([0.5], []), (["meh"], [["POS"], ["NEG"]]), (list("abc"), [])],
)
def test_labels_that_do_not_fit(labels, names):
    with pytest.raises(InputError, match="do not fit"):
        class_indices(labels, names, 2)
