"""Whatever bytes a vocabulary file holds, it is read as written or refused by name."""

import codecs

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from padless import columns

PIECES = [b"\n", b"\r\n", b"\r", b"a", b"b", b"7", b"-", b"_", b" ", b"\0", b"\xff", b"9" * 19]
PIECES += ["é".encode(), "\u2028".encode(), codecs.BOM_UTF8, codecs.BOM_UTF16_LE, b"\x00\xd8"]


@pytest.mark.filterwarnings("ignore:.*only white space")
@pytest.mark.parametrize("dtype", [str, torch.int64])
@settings(max_examples=200)
@given(content=st.lists(st.sampled_from(PIECES), max_size=10).map(b"".join) | st.binary())
@example(content=codecs.BOM_UTF16_LE + b"a")
@example(content=b"7_7")
def test_any_bytes(tmp_path, dtype, content):
    path = tmp_path / "words.txt"
    path.write_bytes(content)
    try:
        column = columns.categorical_column_with_vocabulary_file("a", path, dtype=dtype)
    except (ValueError, TypeError) as error:
        assert "words.txt" in str(error)
        return
    if not content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        lines = path.read_text("utf-8-sig").split("\n")
        while not lines[-1].encode().strip():
            lines.pop()
        entries = lines if dtype is str else [int(line.replace("_", "?")) for line in lines]
        assert column.ids({"a": [entries]}).tolist() == [list(range(len(lines)))]
