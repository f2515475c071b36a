"""What will each user choose next? From a log of events to ten recommendations, with no padding.

A user's last event is the test, and the one before it the validation. All items are ranked.
"""

import argparse
import copy
import time

import events
import torch
from metrics import hit_rate_and_ndcg
from next_item_models import MODELS, Model
from torch import Tensor

import padless
from padless import Ragged

TOP = 10
BATCH_EVENTS = 1536
FEWEST_EVENTS = 3  # one to start from, the validation and the test


def train(model: Model, histories: Ragged, epochs: int, repeats: bool) -> None:
    """Learn from all but each row's last item, and keep the epoch that predicts that one best."""
    inputs = pieces(histories[:, :-2], model.length)
    targets = pieces(histories[:, 1:-1], model.length)
    batches = padless.TokenBatchSampler(inputs.lengths, max(BATCH_EVENTS, model.length))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    best, start = -1.0, time.perf_counter()
    for epoch in range(1, epochs + 1):
        model.train()
        batches.set_epoch(epoch)
        for rows in batches:
            # Every event is scored against every item, and the logits are never stored.
            states = model(inputs[rows])
            loss = padless.linear_cross_entropy(states, model.items.weight, targets[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        ranked = recommend(model, histories[:, :-1], repeats)
        hits, ndcg = hit_rate_and_ndcg(ranked, histories[:, -1])
        seconds = time.perf_counter() - start
        print(row(f"epoch {epoch}", hits, ndcg), f"{seconds:5.0f} s", flush=True)
        if ndcg > best:
            best, state = ndcg, copy.deepcopy(model.state_dict())
    model.load_state_dict(state)


def pieces(rows: Ragged, length: int) -> Ragged:
    """The same items in rows of at most `length`, cut from each row's end."""
    last = rows.positions().flip(1) % length == 0
    ends = last.values.nonzero()[:, 0] + 1
    return Ragged(rows.values, torch.cat([ends.new_zeros(1), ends]))


@torch.no_grad()
def recommend(model: Model, histories: Ragged, repeats: bool) -> Tensor:
    """Each user's best items, `[users, TOP]`. Only with `repeats` may they be from the history."""
    model.eval()
    recent = histories[:, -model.length :]
    batches = padless.TokenBatchSampler(recent.lengths, 256 * model.length, shuffle=False)
    users = torch.cat([model(recent[rows])[:, -1] for rows in batches])
    seen = None if repeats else histories
    return padless.linear_topk(users, model.items.weight, TOP, exclude=seen)[1]


def most_popular(histories: Ragged, items: int, repeats: bool) -> Tensor:
    """The baseline: an item's score is its number of events."""
    counts = histories.values.bincount(minlength=items).float()[:, None]
    seen = None if repeats else histories
    return padless.linear_topk(counts.new_ones(len(histories), 1), counts, TOP, exclude=seen)[1]


def row(name: str, hits: float, ndcg: float) -> str:
    return f"  {name:<12}{hits:8.4f}{ndcg:9.4f}"


def usable(log: events.Log, repeats: bool) -> Ragged:
    """The histories that are long enough to score. Says what that leaves out."""
    lengths = log.histories.lengths
    print(f"{lengths.sum():,} events of {len(log.users):,} users and {len(log.items):,} items")
    if lengths.max() <= FEWEST_EVENTS:
        raise ValueError(f"Nothing to learn from: no user has more than {FEWEST_EVENTS} events.")
    if (short := lengths < FEWEST_EVENTS).any():
        print(
            f"Left out, with fewer than {FEWEST_EVENTS} events each: {short.sum():,} users and "
            f"their {lengths[short].sum():,} events."
        )
    histories = log.histories[~short]
    repeated = (histories[:, :-1] == histories[:, -1].unsqueeze(1)).any(1).sum()
    if repeated and not repeats:
        print(f"Misses without --repeats: {repeated:,} users end on an item that they had before.")
    return histories


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).nonzero().device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error!s:.200}") from None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="gru", help="%(default)s by default")
    add("--epochs", type=positive, default=10, help="the best of these is kept; 10 by default")
    add("--length", type=positive, default=50, help="the most events that the model reads at once")
    add("--repeats", action="store_true", help="also recommend items that the user has had")
    add("--user", help="the id of the user to recommend to; the first by default")
    add("--device", type=device, default="cpu", help="such as cuda")
    events.add_arguments(parser)
    args = parser.parse_args(argv)
    try:
        log = events.load(args)
        histories = usable(log, args.repeats).to(args.device)
    except ValueError as error:
        parser.error(str(error))
    if args.user is not None and args.user not in log.users:
        parser.error(f"--user is {args.user!r}, which is not among {log.users[:3]} and the rest.")

    torch.manual_seed(0)
    model = MODELS[args.model](len(log.items), args.length).to(args.device)
    past, last = histories[:, :-1], histories[:, -1]
    print("\nvalidation       HR@10  NDCG@10")
    train(model, past, args.epochs, args.repeats)

    print("\ntest             HR@10  NDCG@10")
    print(row(args.model, *hit_rate_and_ndcg(recommend(model, past, args.repeats), last)))
    # A copy for serving, whose table and recurrent layer take a quarter of the memory.
    served = padless.freeze(model, torch.int8)
    print(row("in int8", *hit_rate_and_ndcg(recommend(served, past, args.repeats), last)))
    popular = most_popular(past, len(log.items), args.repeats)
    print(row("popularity", *hit_rate_and_ndcg(popular, last)))

    user = 0 if args.user is None else log.users.index(args.user)
    history = log.histories[[user]].to(args.device)
    print(f"\nUser {log.users[user]} last chose {log.items[history.values[-1]]}. Next:")
    for rank, item in enumerate(recommend(served, history, args.repeats)[0].tolist(), 1):
        if item >= 0:  # there may be fewer items left than TOP
            print(f"{rank:4}. {log.items[item]}")


if __name__ == "__main__":
    main()
