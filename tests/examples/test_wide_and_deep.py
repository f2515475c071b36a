import gzip
import runpy
from pathlib import Path

import pandas as pd
import pytest

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "wide_and_deep.py"))
HEADER = ",".join(example["UCI_FIELDS"])


def records(count):
    """Made-up people, whose income follows from their schooling and their job together."""
    for n in range(count):
        school, job = n % 2, n // 2 % 2
        yield (
            f"{20 + n // 4 % 5},{'Private' if job else '?'},1,"
            f"{['HS-grad', 'Masters'][school]},9,Divorced,"
            f"{['Sales', 'Tech-support'][job]},Wife,Other,Female,0,0,{'?' if n == 3 else 40},Peru,"
            f"{['<=50K', '>50K'][school ^ job]}"
        )


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return str(path)


def test_it_learns_a_rule_that_needs_a_cross(tmp_path):
    path = write(tmp_path / "census.csv", [HEADER, *records(200)])
    assert example["main"]([path, "--epochs", "15"]) > 0.99


def test_files_as_uci_and_spreadsheets_write_them_read_as_the_clean_one(tmp_path):
    clean = example["read_census"](write(tmp_path / "clean.csv", [HEADER, *records(8)]))
    uci = ["|1x3 Cross validator", *(f"{line.replace(',', ', ')}." for line in records(8)), ""]
    sheet = "\r\n".join(["Census", HEADER.upper().replace("_", " "), *records(8), ",,,"])
    (tmp_path / "sheet.csv.gz").write_bytes(
        gzip.compress(sheet.replace(",", ";").encode("utf-16"), mtime=0)
    )

    assert clean.income.tolist() == [0, 1, 1, 0] * 2 and clean.workclass.isna().sum() == 4
    for path in (write(tmp_path / "adult.test", uci), tmp_path / "sheet.csv.gz"):
        frame = example["read_census"](path)
        pd.testing.assert_frame_equal(frame.reset_index(drop=True), clean.reset_index(drop=True))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20,", "2O,", "line 2: age must be a whole number"),
        (">50K", "rich", "line 3: income must be <=50K or >50K, got 'rich'"),
        ("Masters,", "", "line 3: 14 fields, not 15"),
        ("race", "colour", "must name each of race once"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, old, new, message):
    lines = [line.replace(old, new) for line in (HEADER, *records(3))]
    with pytest.raises(ValueError, match=message):
        example["read_census"](write(tmp_path / "bad.csv", lines))
