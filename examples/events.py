"""A log of events as one history for each user. No event is dropped: a bad line is an error."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import ratings
import tabular

import padless
from padless import Ragged

# The other names that each column may have, ignoring case and punctuation.
COLUMNS = {
    "user": ("userid", "uid", "viewer", "customer", "customerid", "visitorid", "reviewerid"),
    "item": ("itemid", "movie", "movieid", "film", "filmid", "product", "productid", "asin"),
    "time": ("timestamp", "ts", "date", "datetime", "eventtime", "unixreviewtime"),
    "title": (),
}
ROLES = ("user", "item", "time")
MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", r"\N")
FORMS = (
    "A table needs commas, semicolons, tabs or bars, and a header (or --header) that names the "
    "user and the item (or --user-column and --item-column). Otherwise give each user one line: "
    "their id and then their items, separated by spaces"
)
SEPARATOR = re.compile(r" *([,;|\t]) *| +")


class Log(NamedTuple):
    histories: Ragged  # a row of item numbers for each user, oldest first
    users: list[str]  # the id of each row
    items: list[str]  # the id of each item number, and its title if there is one


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own events, in place of MovieLens").add_argument
    add("--data", type=Path, metavar="FILE", help="CSV, Parquet, or one user a line")
    for role in ROLES:
        add(f"--{role}-column", metavar="NAME", help=f"the header's name for the {role}")
    add("--header", metavar="NAMES", help="for a table with none, such as user,item,rating,time")
    add("--time-format", metavar="FORMAT", help="for dates unlike 2024-01-31, such as %%d/%%m/%%Y")


def load(args: argparse.Namespace) -> Log:
    names = {role: name for role in ROLES if (name := getattr(args, f"{role}_column"))}
    if args.data:
        header = args.header.split(",") if args.header else ()
        return to_log(read(args.data, names, header, args.time_format))
    if names or args.header or args.time_format:
        raise ValueError("The flags that describe a file need --data.")
    frame = ratings.movielens().rename(columns={"film": "item"}).astype({"user": str})
    # Many ratings share a timestamp and are sorted by film, which would give the next one away.
    return to_log(frame.sample(frac=1, random_state=0))


def to_log(frame: pd.DataFrame) -> Log:
    """Events of the same time, or with no times at all, stay in the frame's order."""
    numbers, ids = pd.factorize(frame["item"], sort=True)
    events = frame.filter(["user", "time"]).assign(item=numbers)
    rows = padless.group(events, "user", order_by="time" if "time" in frame else None)
    titles = frame.groupby("item")["title"].first().dropna() if "title" in frame else {}
    return Log(rows["item"], rows["user"], [f"{id}  {titles.get(id, '')}".strip() for id in ids])


def read(
    path: Path, names: Mapping[str, str], header: Sequence[str] = (), time_format: str | None = None
) -> pd.DataFrame:
    """Read a table, or else one user a line. `names` holds the file's own name for any role."""
    try:
        text = _read_table(path, names, header)
    except tabular.MissingColumnsError as error:
        if names or header or tabular.is_parquet(path):
            raise ValueError(f"{error} {FORMS}.") from None
        text = _read_lines(path)
    if text.empty:
        raise ValueError(f"{path} holds no events. {FORMS}.")

    frame = text.mask(text.isin(MISSING))
    for role in ("user", "item"):
        tabular.check(path, text[role], frame[role].isna(), f"{role} is {{}}, not an id")
        frame[role] = tabular.ids(text[role])
    if "time" in text:
        if time_format:
            times = pd.to_datetime(text["time"], format=time_format, utc=True, errors="coerce")
        else:
            times = tabular.times(text["time"])
        message = "time is {}. Give numbers, dates like 2024-01-31, or the --time-format of all"
        tabular.check(path, text["time"], times.isna(), message)
        frame["time"] = times
    return frame


def _read_table(path: Path, names: Mapping[str, str], header: Sequence[str]) -> pd.DataFrame:
    columns = {role: others for role, others in COLUMNS.items() if role not in names}
    columns |= dict.fromkeys(names.values(), ())
    text = tabular.read(path, columns, {"time", "title"} - {*names.values()}, header)
    text = text.rename(columns={name: role for role, name in names.items()})
    if not {"user", "item", *names} <= {*text}:
        raise ValueError(f"{path}: the user, the item and the time must be different columns.")
    if "time" not in text:
        print("No column of times was found (see --time-column), so the file's order is used.")
    return text


def _read_lines(path: Path) -> pd.DataFrame:
    rows, marks = {}, set()
    for number, line in enumerate(tabular.read_text(path, "backslashreplace").split("\n"), 1):
        if line := line.strip().rstrip(",;|"):
            parts = SEPARATOR.split(line)
            user, *items = (part.strip("\"'[]") for part in parts[::2])
            if len(set(parts[3::2])) > 1:
                raise ValueError(f"{path}, line {number}: its separators differ. {FORMS}.")
            marks.update(parts[3::2] or parts[1::2])
            rows[number] = user.removesuffix(":"), items
    text = pd.DataFrame.from_dict(rows, "index", columns=["user", "item"]).rename_axis("line")
    counts = text["item"].map(len)

    # A table with no header, or an unknown one, must not have its times taken for items.
    if any(marks) and counts.nunique() == 1:
        raise ValueError(f"{path} looks like a table, but no header was recognised. {FORMS}.")
    if (counts > 1).any():  # only lines of "user item" may repeat a user
        repeated = text["user"].duplicated()
        tabular.check(path, text["user"], repeated, f"user {{}} has an earlier line. {FORMS}")
    if (bare := counts == 0).any():
        print(f"Left out, with no items: {bare.sum():,} users, the first on line {bare.idxmax()}.")
    return text[~bare].explode("item").astype("string")
