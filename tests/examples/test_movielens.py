import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
CLEAN = "userId,movieId,rating,timestamp\n7,a,3.5,20\n7,b,4,10\n"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return __import__


def run_demo(monkeypatch, capsys, *args):
    monkeypatch.setattr(sys, "argv", ["movielens.py", *map(str, args)])
    runpy.run_path(str(EXAMPLES / "movielens.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    return {line[:28].strip(): line[28:] for line in lines}


def test_it_learns_a_users_own_ratings(example, monkeypatch, capsys, tmp_path):
    # Viewers are generous or harsh, which their histories show and a film's like-rate does not.
    rows = [
        f"{v},{(v + t) % 9},{2 + 3 * (v % 2)},{t}" for v in range(40) for t in range(10 + v % 7)
    ]
    path = tmp_path / "ratings.csv"
    path.write_text("\n".join(["user,item,rating,time", *rows]))
    table = run_demo(monkeypatch, capsys, "--data", path, "--epochs", 5)
    assert float(table["test AUC"]) > 0.95
    assert float(table["the film's like-rate"]) < 0.7
    peers = {name.split()[-1] for name in table if name.startswith("plain PyTorch")}
    assert peers == {"padded", "packed", "buckets"}


def test_it_reaches_its_auc_on_movielens(example):
    demo, ratings = example("movielens"), example("ratings")
    data = ratings.to_histories(ratings.movielens(), liked=4)
    model = demo.Model(films=9066, genres=20)
    demo.train(model, data.select(~data.held_out), epochs=2)
    test = data.held_out.values
    assert demo.auc(demo.predict(model, data)[test], data.liked.values[test]) >= 0.78


@pytest.mark.parametrize(("packed", "buckets"), [(True, 1), (False, 1), (False, 3), (False, 9)])
def test_the_plain_model_is_the_same_model(example, packed, buckets):
    demo, plain, ratings = example("movielens"), example("plain_pytorch"), example("ratings")
    batch = ratings.to_histories(ratings.movielens()[:400], liked=4)
    model = demo.Model(films=400, genres=20).eval()
    args, labels = plain.rearranged(batch, packed, buckets)
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    expected = loss(model(batch), batch.liked)
    torch.testing.assert_close(loss(plain.Plain(model).eval()(*args), labels), expected)


def test_the_peers_buckets_pad_the_least(example):
    lengths = torch.tensor([9, 2, 100, 1, 10, 2, 8])
    groups = example("plain_pytorch").by_length(lengths, 3)
    assert [lengths[rows].tolist() for rows in groups] == [[1, 2, 2], [8, 9, 10], [100]]


def test_auc_counts_a_tie_as_a_half(example):
    scores, labels = torch.tensor([0.1, 0.5, 0.5, 0.9]), torch.tensor([0, 0, 1, 1])
    assert example("metrics").auc(scores, labels) == 0.875


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace(",", ";").replace("3.5", "3,5").encode(),
        CLEAN.replace(",", " , ").encode(),
        b"My ratings\n\n" + CLEAN.upper().replace("A,", "a,").replace("B,", "b,").encode(),
        CLEAN.replace(",20", ",2024-02-01").replace(",10", ",2024-01-31 09:00").encode(),
    ],
)
def test_files_as_people_save_them(example, tmp_path, data):
    (path := tmp_path / "ratings.csv").write_bytes(data)
    frame = example("ratings").read_csv(path).sort_values("time")
    assert frame[["user", "film", "rating"]].values.tolist() == [["7", "b", 4], ["7", "a", 3.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3.5", "good"), "line 2: rating is 'good', not a number"),
        (CLEAN.replace("7,b", ",b"), "line 3: user is '', not an id"),
        (CLEAN.replace(",20", ",01/02/2024"), "line 2: time is '01/02/2024'"),
        (CLEAN + "7,c,3,5,30\n", "line 4: 5 fields for 4 columns"),
        (CLEAN.replace("rating", "stars"), "needs a header with userId"),
        ("", "needs a header with userId"),
        (CLEAN, "must hold ratings both below 4 and not"),
        (CLEAN.splitlines()[0], "holds no ratings"),
    ],
)
def test_a_bad_file_is_explained(example, monkeypatch, capsys, tmp_path, text, message):
    (path := tmp_path / "ratings.csv").write_text(text)
    with pytest.raises(SystemExit):
        run_demo(monkeypatch, capsys, "--data", path)
    assert message in capsys.readouterr().err
