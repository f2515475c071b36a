from pathlib import Path

import pytest
import torch
from support import assert_near

pytestmark = pytest.mark.filterwarnings("error:padless.scan")


@pytest.fixture
def clicks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return __import__("clicks")


@pytest.fixture
def path(tmp_path):
    """Viewers are generous or harsh, which only their histories show."""
    rows = [
        f"{v},{(v + t) % 9},{2 + 3 * (v % 2)},{t},{'a|b' if t % 3 else 'c'}"
        for v in range(24)
        for t in range(8 + v % 5)
    ]
    (tmp_path / "ratings.csv").write_text("\n".join(["user,item,rating,time,genres", *rows]))
    return tmp_path / "ratings.csv"


def test_both_models_learn_from_the_history(clicks, path, capsys):
    clicks.main(["--data", str(path), "--epochs", "6", "--history", "4"])
    table = {line[:32].strip(): line[32:] for line in capsys.readouterr().out.splitlines()}
    assert float(table["DIN test AUC"]) > 0.95
    assert float(table["DIEN test AUC"]) > 0.95


def test_an_example_holds_no_later_film_and_not_its_own_rating(clicks, path):
    data = clicks.ratings.to_histories(clicks.ratings.read_csv(path), liked=4)
    data = data._replace(films=data.films.positions(), previous=data.films.positions() - 1)
    features, _ = clicks.examples(data, data.films.offsets[1] + torch.tensor([1, 5]), history=3)
    assert features["film"].tolist() == [[0, 1], [2, 3, 4, 5]]
    assert features["rating"].tolist() == [[0], [2, 3, 4]]


def test_the_plain_models_are_the_same_model(clicks, path):
    data, plain = clicks.ratings.to_histories(clicks.ratings.read_csv(path), 4), clicks.clicks_plain
    features, _ = clicks.examples(data, data.films.offsets[:4] + torch.tensor([2, 7, 1, 4]), 5)
    model = clicks.Model(clicks.DIEN(), films=9, genres=3)
    for layout in plain.LAYOUTS:
        args, order = plain.rearranged(features, layout)
        assert_near(plain.Plain(model, layout)(*args), model(features)[order])
