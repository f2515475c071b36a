"""Time padless beside its peers, on this machine. Results must agree before they are timed."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path

import torch

from padless.bench import _chart, _report
from padless.bench._harness import Row, Settings
from padless.bench._workloads import Bags, Sequences, read_lengths

# Each is a module here whose `run(settings)` yields Rows.
SUITES = [
    "recurrent",
    "recurrent_options",
    "scan",
    "serving",
    "drop_in",
    "torch_backend",
    "scaling",
    "embedding_bag",
    "sparse_step",
    "dropout_add",
    "attention",
    "transformer",
    "sasrec",
    "linear_cross_entropy",
    "linear_topk",
    "int8_tables",
    "packing",
    "along_rows",
    "group",
    "columns",
    "block_lstm",
    "distributed",
    "table_policies",
    "gru4rec",
]


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        settings = _settings(args)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.threads:
        torch.set_num_threads(args.threads)
    machine = _report.describe_machine(settings)
    print(", ".join(f"{key}: {value}" for key, value in machine.items()))

    rows: list[Row] = []
    for suite in args.suites or (["recurrent", "embedding_bag"] if settings.custom else SUITES):
        torch.manual_seed(0)
        tables: dict[str, list[Row]] = {}
        print(f"\n{suite} ", end="", file=sys.stderr, flush=True)
        for row in importlib.import_module(f"padless.bench.{suite}").run(settings):
            tables.setdefault(row.table, []).append(row)
            print(".", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
        for table in tables.values():
            print(f"\n{_report.format_table(table)}", flush=True)
            rows += table
        if args.json:  # after each suite, so that an interrupted run keeps what it measured
            _report.write_json(args.json, machine, rows)
    if not rows:
        parser.error(f"these suites have no workload named {' or '.join(settings.workloads)}")
    if args.chart:
        _chart.write_chart(args.chart, machine, rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m padless.bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--threads", type=positive, help="torch's number by default")
    parser.add_argument("--workloads", nargs="+", default=[], help="only the workloads named")
    parser.add_argument("--seconds", type=float, default=1.0, help="time given to each contender")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw them, as .svg, .png or .pdf"
    )
    own = parser.add_argument_group("your own workload, in place of the named ones")
    own.add_argument(
        "--lengths", type=Path, metavar="FILE", help="one batch: a length on each line"
    )
    own.add_argument("--batch", type=positive, help="or this many sequences (64)")
    own.add_argument("--length", type=positive, help="all of this length (50)")
    own.add_argument("--hidden", type=positive, help="the hidden size, and a table's width (128)")
    own.add_argument("--inputs", type=positive, help="the input size (the hidden size)")
    own.add_argument("--rows", type=positive, help="a table's rows (100000)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _settings(args: argparse.Namespace) -> Settings:
    """Everything that can be wrong with the arguments is found here, before any time is spent."""
    for suite in args.suites:
        if suite not in SUITES:
            raise ValueError(f"no suite is named {suite!r}; choose from {', '.join(SUITES)}")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if args.device not in (devices := ["cpu", *(["cuda"] if gpus else []), *gpus]):
        raise ValueError(f"--device is {args.device}, but this machine has {', '.join(devices)}")
    for path in (args.json, args.chart):
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if args.chart and args.chart.suffix not in (".svg", ".png", ".pdf"):
        raise ValueError(f"--chart must end in .svg, .png or .pdf, got {args.chart}")
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib, which padless's bench extra installs")
    if args.lengths and (args.batch or args.length):
        raise ValueError("--lengths gives the whole batch, so leave out --batch and --length")

    names, custom = tuple(args.workloads), []
    if any((args.lengths, args.batch, args.length, args.hidden, args.inputs, args.rows)):
        equal = torch.full((args.batch or 64,), args.length or 50)
        lengths, hidden = read_lengths(args.lengths) if args.lengths else equal, args.hidden or 128
        names += ("yours",)
        custom = [
            Sequences("yours", lengths, args.inputs or hidden, hidden),
            Bags("yours", lengths, args.rows or 100_000, hidden),
        ]
    dtype = getattr(torch, args.dtype)
    return Settings(torch.device(args.device), dtype, names, args.seconds, tuple(custom))


if __name__ == "__main__":
    main()
