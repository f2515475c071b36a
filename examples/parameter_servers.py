"""The MovieLens model, with its film table on parameter servers. Kill any rank and it resumes.

Run by itself, this starts its ranks under torchrun, on loopback. Under torchrun, it is a rank.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

import ratings
import torch
import torch.distributed as dist
from metrics import auc
from movielens import BATCH, WIDTH, Model, predict
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

from padless.distributed import CheckpointError, Cluster, ClusterError, shard_embeddings, to_local

LR = 3e-3
POLICIES = {
    "admit_after": "a film gets a row once it has been trained on in N steps",
    "ttl": "a film loses its row after N steps without a use",
    "capacity": "keep the rows of at most N films",
}


def train(cluster: Cluster, args: argparse.Namespace) -> None:
    data = read_data(args)
    training = data.select(~data.held_out)
    torch.manual_seed(0)
    model = Model(int(data.films.values.max()) + 1, int(data.genres.flat_values.max()) + 1)
    viewers = len(data.films)
    order = [rows for _ in range(args.epochs) for rows in torch.randperm(viewers).split(BATCH)]

    policies = {name: getattr(args, name) for name in POLICIES if getattr(args, name)}
    if policies:
        model.films.to("meta")  # so that the table starts with no rows
    options = {"optimizer": "adam", "lr": LR, "init_std": 0.1} | policies
    shard_embeddings(model.films, cluster, min_rows=0, **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=LR)
    try:
        saved = cluster.load(args.checkpoint)
    except FileNotFoundError:
        pass
    else:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        report(cluster, f"resumed from step {cluster.steps}")
    parallel = DistributedDataParallel(model, process_group=cluster.trainer_group)

    # The data and the dropout follow from the step alone, so a replay repeats them.
    for rows in order[cluster.steps :]:
        torch.manual_seed(cluster.steps * cluster.trainers + cluster.rank)
        batch = training.select(rows[cluster.rank :: cluster.trainers])
        loss = binary_cross_entropy_with_logits(parallel(batch), batch.liked, reduction="sum")
        # Gradients are averaged over the trainers, so this gives the mean over all their ratings.
        loss = loss * cluster.trainers / training.liked.lengths[rows].sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        cluster.step()
        if cluster.steps % args.save_every == 0 or cluster.steps == len(order):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            cluster.save(args.checkpoint, extra=state, delta=True)
            report(cluster, f"step {cluster.steps} of {len(order)} saved")
        if cluster.steps == args.kill_at and cluster.rank == 0 and attempt() == 0:
            report(cluster, f"step {cluster.steps}: killing rank 0")
            os.kill(os.getpid(), signal.SIGKILL)

    counts = model.films.table.counts()
    megabytes = counts.rows * 3 * WIDTH * 4 / 1e6  # a row, and Adam's two moments
    report(cluster, f"{counts.rows} rows in {megabytes:.1f} MB, after {counts.evictions} evictions")
    to_local(model)
    cluster.close()
    if cluster.rank == 0:
        test = data.held_out.values
        print(f"test AUC {auc(predict(model, data)[test], data.liked.values[test]):.6f}")


def read_data(args: argparse.Namespace) -> ratings.Histories:
    frame = ratings.read_csv(args.data) if args.data else ratings.movielens()
    return ratings.to_histories(frame, args.liked)


def report(cluster: Cluster, message: str) -> None:
    if cluster.rank == 0:
        print(message, flush=True)


def attempt() -> int:
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def run_rank(args: argparse.Namespace) -> None:
    # A store must not be reused after a restart: it holds the addresses of the dead ranks.
    store = (args.scratch / f"store{attempt()}").as_uri() if args.scratch else "env://"
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    with Cluster.from_process_group(servers=args.servers) as cluster:
        if cluster.is_server:
            cluster.serve()
        else:
            train(cluster, args)
    dist.destroy_process_group()


def launch(args: argparse.Namespace) -> None:
    from torch.distributed import run as torchrun

    # torchrun's default store listens on every interface. These settings use files instead.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as scratch:
        torchrun.main(
            [
                "--nnodes=1",
                f"--nproc-per-node={args.trainers + args.servers}",
                "--max-restarts=3",
                "--local-addr=127.0.0.1",
                "--rdzv-backend=c10d",
                "--rdzv-conf=store_type=file",
                f"--rdzv-endpoint={scratch}/rdzv",
                "--rdzv-id=movielens",
                "--",
                __file__,
                *sys.argv[1:],
                f"--scratch={scratch}",
                f"--checkpoint={args.checkpoint or Path(scratch, 'checkpoint')}",
            ]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", type=int, default=2, help="%(default)s by default")
    parser.add_argument("--servers", type=int, default=2, help="0 puts a shard on each trainer")
    parser.add_argument("--checkpoint", type=Path, help="a directory to keep, and to resume from")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS", help="10 by default")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill -9 a rank there, once")
    parser.add_argument("--data", type=Path, help="a ratings file, as for movielens.py")
    parser.add_argument("--liked", type=float, default=4, help="the lowest rating that is a like")
    parser.add_argument("--epochs", type=int, default=2, help="%(default)s by default")
    for name, meaning in POLICIES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name, least in {
        "trainers": 1,
        "servers": 0,
        "save_every": 1,
        **dict.fromkeys(POLICIES, 1),
    }.items():
        if getattr(args, name) is not None and getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")

    if dist.is_torchelastic_launched():
        if args.checkpoint is None:
            parser.error("under torchrun, --checkpoint is required")
        try:
            return run_rank(args)
        except (CheckpointError, ClusterError) as error:
            sys.exit(str(error))
    try:
        read_data(args)  # a bad file is reported once, and not by every rank at every restart
    except (OSError, ValueError) as error:
        parser.error(str(error))
    launch(args)


if __name__ == "__main__":
    main()
