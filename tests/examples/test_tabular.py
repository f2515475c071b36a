"""The examples' readers lose no record, and name the line."""

import gzip
from pathlib import Path

import pandas as pd
import pytest

CENSUS = "39,Private,77516,Bachelors,13,Divorced,Sales,Wife,White,Female,0,0,40,Peru,<=50K"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return __import__


def write(folder, lines):
    (folder / "data.csv").write_text("\n".join(lines))
    return folder / "data.csv"


def ratings(count, titles):
    rows = [f"{i % 7},{i},{i % 5 + 1},{1000 + i},{titles.get(i, 'Film')}" for i in range(count)]
    return ["userId,movieId,rating,timestamp,title", *rows]


@pytest.mark.parametrize(
    ("count", "titles"),
    [
        (7, {5: '"Weird Al'}),
        (20_000, {5: '"Weird Al'}),
        (20, {5: '"Weird Al', 9: '"Up, Again"'}),
        (20, {5: '"Weird Al', 9: 'Single 12"'}),
        (20, {5: '"Weird, Al', 6: '"Weird Al'}),
    ],
)
def test_an_unclosed_quote_is_named_with_its_line(example, tmp_path, count, titles):
    with pytest.raises(ValueError, match="line 7: a quote is not closed"):
        example("ratings").read_csv(write(tmp_path, ratings(count, titles)))


def test_quotes_that_lose_nothing_are_read(example, tmp_path):
    titles = {
        0: '"Good,\n\nbad, ""ugly"", a, b, c"',
        1: 'Single 12"',
        2: ' "A, B"',
        3: "x,,",
        4: '"x',
    }
    frame = example("ratings").read_csv(write(tmp_path, [*ratings(5, titles), ""]))
    assert frame.film.to_dict() == {2: "0", 5: "1", 6: "2", 7: "3", 8: "4"}


def test_a_record_is_not_taken_for_a_title(example, tmp_path):
    read = example("wide_and_deep").read_census
    assert len(read(write(tmp_path, [CENSUS.replace("39", "?"), CENSUS]))) == 2
    with pytest.raises(ValueError, match="line 1: 14 fields, not 15"):
        read(write(tmp_path, [CENSUS.replace("Wife,", ""), CENSUS]))
    with pytest.raises(ValueError, match="line 2: a quote is not closed"):
        read(write(tmp_path, [CENSUS, CENSUS.replace("Peru", '"Peru'), CENSUS]))
    with pytest.raises(ValueError, match="line 1: a record comes before the header"):
        example("ratings").read_csv(write(tmp_path, ["1,2,3,4,Film", *ratings(2, {})]))


def test_a_truncated_archive_ends_the_program_with_a_message(example, tmp_path, capsys):
    (tmp_path / "c.csv.gz").write_bytes(gzip.compress(f"{CENSUS}\n".encode() * 10, mtime=0)[:-20])
    with pytest.raises(SystemExit):
        example("wide_and_deep").main([str(tmp_path / "c.csv.gz")])
    assert "c.csv.gz: Compressed file ended" in capsys.readouterr().err


def test_parquet(example, tmp_path):
    frame = pd.DataFrame(
        {
            "user_id": [2**60 + 1, 2**60],
            "item": pd.Categorical(["a", "b"]),
            "rating": [3.5, 4],
            "date": pd.to_datetime(["2024-02-01", "2024-01-31"], utc=True),
            "genres": [["x", "y"], None],
        }
    )
    frame.to_parquet(path := tmp_path / "r.parquet")
    found = example("ratings").read_csv(path).sort_values("time").fillna({"genres": ""})
    assert found.drop(columns="time").values.tolist() == [
        [str(2**60), "b", 4, ""],
        [str(2**60 + 1), "a", 3.5, "x|y"],
    ]
    frame.assign(rating=[1, None]).to_parquet(path)
    with pytest.raises(ValueError, match="row 2: rating is ''"):
        example("ratings").read_csv(path)
