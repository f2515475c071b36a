"""Predict income from census records with a wide and deep model, built from feature columns.

    python examples/wide_and_deep.py train.csv --test test.csv

The data is UCI's Adult set (https://archive.ics.uci.edu/dataset/2/adult), as it comes, as CSV with
a header or as Parquet. Files may be compressed. Without --test, a fifth of the records is held out.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.nn import functional

import padless
from padless import columns as fc

sys.path.insert(0, str(Path(__file__).parent))  # for when this is not run as a script
import tabular

UCI_FIELDS = """age workclass fnlwgt education education_num marital_status occupation relationship
    race sex capital_gain capital_loss hours_per_week native_country income""".split()  # noqa: SIM905
NUMBERS = ["age", "education_num", "capital_gain", "capital_loss", "hours_per_week"]
WORDS = [field for field in UCI_FIELDS if field not in [*NUMBERS, "fnlwgt", "income"]]
NEEDED = [*NUMBERS, *WORDS, "income"]
OTHER_NAMES = {"sex": ["gender"], "education_num": ["educational_num"], "income": ["class"]}
MISSING = ["", "?", "NA", "N/A", "NULL", "null", "NaN", "nan"]
# Not 1.000, which may mean a thousand.
WHOLE_NUMBER = r"[0-9]+(\.0{1,2})?|[0-9](\.[0-9]+)?[eE]\+?[0-9]+"
LABELS = {"<=50K": 0.0, ">50K": 1.0}


class WideAndDeep(nn.Module):
    """A linear model over crosses, which memorises, plus a network over embeddings."""

    def __init__(self, train: pd.DataFrame) -> None:
        super().__init__()
        words = {
            key: fc.categorical_column_with_vocabulary_list(
                key, fc.build_vocabulary(train[key]) or ["none"], num_oov_buckets=1
            )
            for key in WORDS
        }
        numbers, buckets = [], {}
        for key in NUMBERS:
            values = train[key].dropna()
            mean, deviation = values.mean(), values.std(ddof=0) or 1.0
            number = fc.numeric_column(
                key, default_value=mean, normalizer_fn=lambda x, m=mean, d=deviation: (x - m) / d
            )
            numbers.append(number)
            distinct = values.drop_duplicates().sort_values()
            boundaries = distinct[:: max(1, len(distinct) // (12 if key == "age" else 200))]
            buckets[key] = fc.bucketized_column(fc.numeric_column(key), boundaries)
        crosses = [
            fc.crossed_column([words["education"], words["occupation"]], 1000),
            fc.crossed_column([buckets["age"], words["marital_status"], words["sex"]], 1000),
        ]

        # An embedding of width 1 is a weight for each id: a linear model with no one-hot vectors.
        self.wide = fc.DenseFeatures(
            fc.embedding_column(column, 1, "sum", nn.init.zeros_)
            for column in [*words.values(), *buckets.values(), *crosses]
        )
        self.deep = fc.DenseFeatures(
            [*numbers, *(fc.embedding_column(column, 8) for column in words.values())]
        )
        self.network = nn.Sequential(
            nn.Linear(self.deep.width, 64),
            nn.ReLU(),
            nn.Linear(64, 32),
            nn.ReLU(),
            nn.Linear(32, 1),
        )

    def encode(self, frame: pd.DataFrame) -> dict:
        return self.wide.encode(frame) | self.deep.encode(frame)

    def forward(self, batch: dict) -> torch.Tensor:
        return self.wide(batch).sum(1) + self.network(self.deep(batch))[:, 0]


def read_census(path: str) -> pd.DataFrame:
    """The records of a file, indexed by line, with `income` as 0 or 1."""
    frame = read_fields(path)
    for key in [*NUMBERS, "income"]:
        text = frame[key]
        if key == "income":
            frame[key] = text.str.rstrip(".").str.upper().map(LABELS)
            bad, expected = frame[key].isna(), " or ".join(LABELS)
        else:
            frame[key] = pd.to_numeric(text.where(text.str.fullmatch(WHOLE_NUMBER)))
            bad, expected = frame[key].isna() & text.notna(), "a whole number in plain digits"
        tabular.check(path, text.fillna(""), bad, f"{key} must be {expected}, got {{}}")
        if frame[key].isna().all():
            raise ValueError(f"{path}: no record has a value for {key}.")
    return frame


def read_fields(path: str) -> pd.DataFrame:
    frame = tabular.read(path, {key: OTHER_NAMES.get(key, []) for key in NEEDED}, layout=UCI_FIELDS)
    return frame.mask(frame.isin(MISSING))


def auc(scores: torch.Tensor, labels: pd.Series) -> float:
    """The chance that a positive record scores above a negative one."""
    ranks = pd.Series(scores.numpy()).rank()[labels.to_numpy() == 1]
    positives, negatives = len(ranks), len(labels) - len(ranks)
    if not (positives and negatives):
        return float("nan")
    return (ranks.sum() - positives * (positives + 1) / 2) / (positives * negatives)


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", help="a CSV or Parquet file of census records")
    parser.add_argument("--test", help="another, to score the model on")
    parser.add_argument("--epochs", type=int, default=5, help="%(default)s by default")
    args = parser.parse_args(arguments)
    try:
        train = read_census(args.train)
        test = read_census(args.test) if args.test else train.sample(frac=0.2, random_state=0)
    except ValueError as error:
        parser.exit(1, f"{error}\n")
    train = train if args.test else train.drop(test.index)

    torch.manual_seed(0)
    model = WideAndDeep(train)
    optimizer = padless.optim.Adam(
        [{"params": model.wide.parameters(), "lr": 2e-2}]
        + [{"params": part.parameters()} for part in (model.deep, model.network)],
        lr=3e-3,
    )
    # The strings are turned into ids once, and batches are cut from the result.
    inputs, test_inputs = model.encode(train), model.encode(test)
    labels, score = torch.tensor(train.income.to_numpy("float32")), float("nan")
    for epoch in range(1, args.epochs + 1):
        for rows in torch.randperm(len(train)).split(512):
            logits = model({key: value[rows] for key, value in inputs.items()})
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(logits, labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            score = auc(model(test_inputs), test.income)
        print(f"epoch {epoch}: AUC {score:.4f} on {len(test)} held-out records")
    return score


if __name__ == "__main__":
    main()
