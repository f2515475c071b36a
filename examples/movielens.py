"""Will the viewer like the next film? An LSTM over whole rating histories, with no padding."""

import argparse
from pathlib import Path

import plain_pytorch
import ratings
import torch
from metrics import auc
from ratings import Histories
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

import padless
from padless import Ragged

BATCH, WIDTH = 32, 128


class Model(nn.Module):
    def __init__(self, films: int, genres: int):
        super().__init__()
        self.films = padless.nn.Embedding(films, WIDTH)
        self.genres = padless.nn.EmbeddingBag(genres, WIDTH, mode="mean")
        self.previous = padless.nn.Embedding(ratings.RATING_LEVELS + 1, WIDTH)
        self.lstm = padless.nn.LSTM(WIDTH, WIDTH)
        self.residual = padless.nn.DropoutAdd(0.2)
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        for table in (self.films, self.genres, self.previous):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, batch: Histories) -> Ragged:
        # Each of these is a Ragged: one row for each viewer, as long as their history.
        film = self.films(batch.films) + self.genres(batch.genres)
        x = film + self.previous(batch.previous)
        h = self.residual(self.lstm(x)[0], x)
        return self.head(torch.cat([h, film, h * film], dim=-1)).squeeze(-1)


def train(model: Model, data: Histories, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    order = [rows for _ in range(epochs) for rows in torch.randperm(len(data.films)).split(BATCH)]
    for rows in (progress := tqdm(order, desc="training")):
        batch = data.select(rows)
        loss = binary_cross_entropy_with_logits(model(batch), batch.liked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def predict(model: Model, data: Histories) -> torch.Tensor:
    model.eval()
    batches = torch.arange(len(data.films)).split(8 * BATCH)
    return torch.cat([model(data.select(rows)) for rows in batches]).values


def like_rates(data: Histories, films: int) -> torch.Tensor:
    """The baseline: how often each film was liked, or the overall rate if it was never rated."""
    ids, liked = data.films.values, data.liked.values
    rates = ids.bincount(liked, minlength=films) / ids.bincount(minlength=films)
    return rates.nan_to_num(liked.mean().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        help="in place of MovieLens, CSV or Parquet of userId,movieId,rating,timestamp[,genres]",
    )
    parser.add_argument("--liked", type=float, default=4, help="the lowest rating that is a like")
    parser.add_argument("--epochs", type=int, default=2, help="%(default)s by default")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    args = parser.parse_args()
    try:
        torch.zeros(1, device=args.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {args.device} cannot be used: {str(error).splitlines()[0]}")
    try:
        frame = ratings.read_csv(args.data) if args.data else ratings.movielens()
        data = ratings.to_histories(frame, args.liked)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    lengths = data.films.lengths
    print(f"{len(frame):,} ratings, in histories of {lengths.min():,} to {lengths.max():,}")

    torch.manual_seed(0)
    films = int(data.films.values.max()) + 1
    model = Model(films, genres=int(data.genres.flat_values.max()) + 1).to(args.device)
    data = Histories(*(field.to(args.device) for field in data))
    training = data.select(~data.held_out)
    train(model, training, args.epochs)

    test = data.held_out.values
    liked, baseline = data.liked.values[test], like_rates(training, films)[data.films.values]
    table = {
        "test AUC": f"{auc(predict(model, data)[test], liked):.3f}",
        "  the film's like-rate": f"{auc(baseline[test], liked):.3f}",
    }
    ms = plain_pytorch.time_steps(model, training, BATCH)
    ours = ms.pop("padless")
    table["training step"] = f"{ours:.1f} ms"
    for name in sorted(ms, key=ms.get):
        table[f"  plain PyTorch, {name}"] = f"{ms[name]:.1f} ms ({ms[name] / ours:.1f}x)"
    print("\n".join(["", *(f"{name:<28}{value}" for name, value in table.items())]))


if __name__ == "__main__":
    main()
