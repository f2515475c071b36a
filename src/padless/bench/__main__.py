"""Time padless beside its peers, on this machine."""

import argparse
import importlib

import torch

import padless
from padless.bench._harness import Row, Settings
from padless.bench._report import format_table

# Each is a module here whose `run(settings)` yields Rows.
SUITES = [
    "recurrent",
    "recurrent_options",
    "serving",
    "scaling",
    "embedding_bag",
    "sparse_step",
    "dropout_add",
    "packing",
    "columns",
    "block_lstm",
    "distributed",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m padless.bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--workloads", nargs="+", default=[], help="only the workloads named")
    parser.add_argument("--seconds", type=float, default=1.0, help="time given to each contender")
    args = parser.parse_args()
    for suite in args.suites:
        if suite not in SUITES:
            parser.error(f"no suite is named {suite!r}; choose from {', '.join(SUITES)}")

    settings = Settings(
        args.device, getattr(torch, args.dtype), tuple(args.workloads), args.seconds
    )
    print(
        f"torch {torch.__version__}, {padless.backend(args.device)} back end, "
        f"{torch.get_num_threads()} threads, {args.dtype}"
    )
    for suite in args.suites or SUITES:
        torch.manual_seed(0)
        tables: dict[str, list[Row]] = {}
        for row in importlib.import_module(f"padless.bench.{suite}").run(settings):
            tables.setdefault(row.table, []).append(row)
        for rows in tables.values():
            print(f"\n{format_table(rows)}", flush=True)


if __name__ == "__main__":
    main()
