import argparse
import gzip
import math
import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import padless
from padless import Ragged

CLEAN = "user,item,time\nbo,x,30\nann,z,20\nbo,y,10\nann,x,5\nbo,z,30\n"
LINES = "bo y x z\nann x z\n"
HISTORIES = {"ann": ["x", "z"], "bo": ["y", "x", "z"]}
DATED = re.sub(r"(\d+)\n", lambda day: f"2024-01-{int(day[1]):02} 09:00\n", CLEAN)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return __import__


@pytest.fixture
def run(example, tmp_path, capsys):
    def run(text, *args):
        (path := tmp_path / "events.csv").write_text(text)
        example("next_item").main(["--data", str(path), *map(str, args)])
        return capsys.readouterr().out

    return run


def load(events, *args):
    events.add_arguments(parser := argparse.ArgumentParser())
    return events.load(parser.parse_args(list(map(str, args))))


def histories(events, path, *args):
    log = load(events, "--data", path, *args)
    rows = zip(log.users, log.histories.tolist(), strict=True)
    return {user: [log.items[item] for item in row] for user, row in rows}


def hit_rate(output, name):
    return float(re.search(rf"\n  {name} +(\S+)", output)[1])


@pytest.mark.parametrize("model", ["gru", "sasrec", "hstu"])
def test_it_learns_the_order_that_popularity_cannot(run, model):
    lines = [
        " ".join([f"u{user}", *(f"i{(user + step) % 90}" for step in range(5 + user % 7))])
        for user in range(270)
    ]
    output = run("\n".join(lines), "--model", model, "--epochs", 12, "--length", 6, "--user", "u7")
    assert hit_rate(output, model) > 0.9
    assert hit_rate(output, "in int8") > 0.9
    assert hit_rate(output, "popularity") < 0.25
    assert "User u7 last chose i11." in output
    recommended = re.findall(r"\d\. i(\d+)", output)
    assert len(set(recommended)) == 10
    assert recommended[0] == "12"
    assert not {"7", "8", "9", "10", "11"} & set(recommended)


@pytest.mark.parametrize("name", ["gru", "sasrec", "hstu"])
def test_a_step_sees_neither_later_events_nor_other_users(example, name):
    model = example("next_item_models").MODELS[name](items=9, length=5).eval()
    whole = model(Ragged.from_list([[8, 7], [1, 2, 3, 4, 5]]))
    torch.testing.assert_close(whole[1, :3], model(Ragged.from_list([[1, 2, 3]]))[0])
    assert not torch.allclose(whole[1, 2], model(Ragged.from_list([[6, 2, 3]]))[0, 2])


def test_the_last_two_events_are_never_trained_on(run, monkeypatch):
    trained, loss = [], padless.linear_cross_entropy

    def recorded(states, table, targets):
        trained.extend(targets.tolist())
        return loss(states, table, targets)

    monkeypatch.setattr(padless, "linear_cross_entropy", recorded)
    run("ann 0 1 2 3 4 5\nbo 6 7 8 9", "--epochs", 1, "--length", 2)
    assert sorted(trained) == [[1], [2, 3], [7]]


def test_long_histories_are_cut_and_lose_nothing(example):
    pieces = example("next_item").pieces(Ragged.from_list([[1, 2, 3, 4, 5], [], [6, 7]]), 2)
    assert pieces.tolist() == [[1], [2, 3], [4, 5], [6, 7]]


def test_the_metrics(example):
    ranked, targets = torch.tensor([[4, 5, 6], [4, 5, 6], [4, -1, -1]]), torch.tensor([4, 5, 6])
    expected = 2 / 3, (1 + 1 / math.log2(3)) / 3
    assert example("metrics").hit_rate_and_ndcg(ranked, targets) == pytest.approx(expected)


def test_it_says_what_it_leaves_out(run):
    text = "a 1 2 3 4\nb 1 2\nc 5\nd 1 2 3 1\ne\n"
    output = run(text, "--epochs", 1, "--user", "b")
    assert "11 events of 4 users and 5 items" in output
    assert "fewer than 3 events each: 2 users and their 3 events" in output
    assert "with no items: 1 users, the first on line 5" in output
    assert "1 users end on an item that they had before" in output
    assert sorted(re.findall(r"\d\. (\d)\n", output)) == ["3", "4", "5"]
    assert hit_rate(output, "gru") == hit_rate(output, "popularity") == 0.5
    assert hit_rate(run(text, "--epochs", 1, "--repeats"), "gru") == 1
    assert "No column of times" in run("user,item,when\n" + "a,b,1\n" * 4, "--epochs", 1)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("user,item,time", "Export\n\nCustomer ID,product_id,Timestamp").encode(),
        DATED.encode(),
        b"item,user\ny,bo\nx,ann\nx,bo\nz,bo\nz,ann",
        LINES.encode(),
        gzip.compress(LINES.encode("utf-8-sig"), mtime=0),
        b"bo,y,x,z\r\n\r\nann,x,z,\r\n",
        b"bo\ty x z\nann\tx z",
        b"bo: [y, x, z]\nann: [x, z]",
        b"bo y\nann x\nbo x\nbo z\nann z",
    ],
)
def test_files_as_people_save_them(example, tmp_path, data):
    (path := tmp_path / "events").write_bytes(data)
    assert histories(example("events"), path) == HISTORIES


def test_parquet_and_other_column_names(example, tmp_path):
    (path := tmp_path / "events.csv").write_text(DATED)
    frame = pd.read_csv(path, parse_dates=["time"])
    frame = frame.set_axis(["用户", "title", "时间"], axis=1).assign(user=1, date=2)
    frame.to_csv(path, index=False)
    frame.to_parquet(parquet := tmp_path / "events.parquet")
    names = ["--user-column", "用户", "--item-column", "title", "--time-column", "时间"]
    for file in (path, parquet):
        assert histories(example("events"), file, *names) == HISTORIES


def test_a_table_with_no_header_and_dates_of_its_own(example, tmp_path):
    (path := tmp_path / "u.data").write_text(
        "bo\tx\t5\t01/02/2024\nbo\ty\t3\t02/01/2024\nbo\tz\t1\t13/02/2024\n"
    )
    args = ["--header", "user,item,rating,time", "--time-format", "%d/%m/%Y"]
    assert histories(example("events"), path, *args) == {"bo": ["y", "x", "z"]}


def test_movielens_is_whole_and_has_titles(example):
    log = load(example("events"))
    assert (len(log.users), len(log.items), len(log.histories.values)) == (671, 9066, 100_004)
    assert log.items[0] == "1  Toy Story"


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        (CLEAN.replace("ann,z", "ann,"), [], "line 3: item is '', not an id"),
        (CLEAN.replace("ann,z", "NULL,z"), [], "line 3: user is 'NULL', not an id"),
        (CLEAN.replace("20", "01/02/2024"), [], "line 3: time is '01/02/2024'"),
        (CLEAN + "bo,y\n", [], "line 7: time is ''"),
        (CLEAN.replace("user,item", "who,what"), [], "no header was recognised"),
        (CLEAN.removeprefix("user,item,time\n"), [], "no header was recognised"),
        ("n\twho\twhat\n1\tbo\tx\n2\tbo\ty\n", [], "no header was recognised"),
        (CLEAN.replace(",", " "), [], "line 4: user 'bo' has an earlier line"),
        (LINES + "cy,x,,y\n", [], "line 3: item is '', not an id"),
        (DATED, ["--time-format", "%d/%m/%Y"], "line 2: time is '2024-01-30 09:00'"),
        ("bo,Toy Story,Heat\n", [], "line 1: its separators differ"),
        (CLEAN, ["--time-column", "when"], "the header must name each of when"),
        (CLEAN, ["--user-column", "item"], "must be different columns"),
        ("", [], "holds no events"),
        ("user,item,time\n", [], "holds no events"),
        (CLEAN, [], "no user has more than 3 events"),
        ("bo 1 2 3 4", ["--user", "cy"], "--user is 'cy'"),
        (CLEAN, ["--device", "cuda:99"], "cannot use 'cuda:99'"),
        (CLEAN, ["--epochs", "0"], "invalid positive value: '0'"),
    ],
)
def test_bad_input_is_explained(run, capsys, text, args, message):
    with pytest.raises(SystemExit):
        run(text, *args)
    assert message in capsys.readouterr().err
