"""Will the viewer like this film, given the ones before it? DIN and DIEN, from feature columns."""

import argparse
from pathlib import Path

import clicks_plain
import ratings
import torch
from metrics import auc
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

import padless
from padless import Ragged, columns

BATCH, WIDTH = 128, 36


def examples(data: ratings.Histories, items: Tensor, history: int) -> tuple[dict, Tensor]:
    """The features and labels of some ratings. Each row is earlier films, then the candidate."""
    lengths = data.films.positions().values[items].clamp(max=history) + 1
    index = Ragged.from_lengths((items + 1 - lengths).repeat_interleave(lengths), lengths)
    index = index + index.positions()
    features = {
        "film": data.films.values[index],
        "genres": index.with_values(data.genres.values[index.values]),
        # A film's rating is stored with the film after it, so the candidate's is not here.
        "rating": data.previous.values[index].slice(1, None),
    }
    return features, data.liked.values[items]


def embedded(**buckets: tuple[int, int]) -> columns.SequenceFeatures:
    ids = columns.sequence_categorical_column_with_identity
    return columns.SequenceFeatures(
        [
            columns.embedding_column(ids(key, count), width)
            for key, (count, width) in buckets.items()
        ]
    )


class DIN(nn.Module):
    """Deep Interest Network (Zhou et al., 2018): the history, weighed by the candidate."""

    def __init__(self):
        super().__init__()
        self.weigh = nn.Sequential(nn.Linear(4 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, history: Ragged, candidate: Tensor) -> Tensor:
        query = candidate[history.row_ids()]
        pairs = torch.cat([query, history, query - history, query * history], dim=-1)
        return (self.weigh(pairs) * history).mean(1)


class DIEN(nn.Module):
    """Deep Interest Evolution Network (Zhou et al., 2019), without its auxiliary loss.

    A GRU finds the interests, and a second, whose update gate is scaled by attention, follows
    those that bear on the candidate.
    """

    def __init__(self):
        super().__init__()
        self.gru = padless.nn.GRU(WIDTH, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.of_x, self.of_h = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def step(self, h: Tensor, item: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        x, score = item
        (xr, xz, xn), (hr, hz, hn) = self.of_x(x).chunk(3, -1), self.of_h(h).chunk(3, -1)
        new = (xn + (xr + hr).sigmoid() * hn).tanh()
        return torch.lerp(h, new, score * (xz + hz).sigmoid()), None

    def forward(self, history: Ragged, candidate: Tensor) -> Tensor:
        interests, _ = self.gru(history)
        scores = (interests * self.query(candidate)[:, None]).sum(-1, keepdim=True).softmax(1)
        return padless.scan(self.step, torch.zeros_like(candidate), (interests, scores))[0]


class Model(nn.Module):
    def __init__(self, interest: nn.Module, films: int, genres: int):
        super().__init__()
        self.films = embedded(film=(films, WIDTH // 2), genres=(genres, WIDTH // 2))
        self.ratings = embedded(rating=(ratings.RATING_LEVELS + 1, WIDTH))
        self.interest = interest
        self.head = nn.Sequential(nn.Linear(4 * WIDTH, 80), nn.ReLU(), nn.Linear(80, 1))

    def forward(self, features: dict) -> Tensor:
        films = self.films(features)
        history, candidate = films.slice(0, -1) + self.ratings(features), films[:, -1]
        interest = self.interest(history, candidate)
        parts = [candidate, history.mean(1), interest, interest * candidate]
        return self.head(torch.cat(parts, dim=-1)).squeeze(-1)


def train(model: Model, data: ratings.Histories, items: Tensor, history: int, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    order = [rows for _ in range(epochs) for rows in items[torch.randperm(len(items))].split(BATCH)]
    for rows in tqdm(order, desc=type(model.interest).__name__):
        features, labels = examples(data, rows, history)
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(model(features), labels).backward()
        optimizer.step()


@torch.no_grad()
def predict(model: Model, data: ratings.Histories, items: Tensor, history: int) -> Tensor:
    return torch.cat([model(examples(data, rows, history)[0]) for rows in items.split(8 * BATCH)])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a ratings file, as for movielens.py")
    parser.add_argument("--liked", type=float, default=4, help="the lowest rating that is a like")
    parser.add_argument("--history", type=int, default=100, help="the most films to look back on")
    parser.add_argument("--epochs", type=int, default=1, help="%(default)s by default")
    args = parser.parse_args(argv)
    if min(args.history, args.epochs) < 1:
        parser.error(f"--history and --epochs must be positive, got {args.history}, {args.epochs}")
    try:
        frame = ratings.read_csv(args.data) if args.data else ratings.movielens()
        data = ratings.to_histories(frame, args.liked)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    torch.manual_seed(0)
    sizes = int(data.films.values.max()) + 1, int(data.genres.flat_values.max()) + 1
    held_out, has_history = data.held_out.values, data.films.positions().values > 0
    training, test = (mask.nonzero()[:, 0] for mask in (has_history & ~held_out, held_out))
    table = {}
    for interest in (DIN, DIEN):
        model = Model(interest(), *sizes)
        train(model, data, training, args.history, args.epochs)
        score = auc(predict(model, data, test, args.history), data.liked.values[test])
        table[f"{interest.__name__} test AUC"] = f"{score:.3f}"

    chosen = training[torch.randperm(len(training))].split(BATCH)[:4]
    ms = clicks_plain.time_steps(model, [examples(data, rows, args.history) for rows in chosen])
    table["DIEN training step"] = f"{(ours := ms.pop('padless')):.1f} ms"
    table |= {f"  plain PyTorch, {name}": f"{t:.1f} ms ({t / ours:.1f}x)" for name, t in ms.items()}
    print("\n".join(["", *(f"{name:<32}{value}" for name, value in table.items())]))


if __name__ == "__main__":
    main()
