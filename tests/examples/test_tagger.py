import gzip
import itertools
import runpy
from pathlib import Path

import pytest
import torch

from padless import Ragged

tagger = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tagger.py"))

SENTENCES = [[("#", "SYM"), ("café", "NOUN")], [('"', "PUNCT"), ("#", "SYM")]]
TABS = '# made up\n#\tSYM\tNN\ncafé\tNOUN\tNN\n\n\n"\tPUNCT\t``\n#\tSYM\tNN'


def conllu(number, word, tag):
    return "\t".join([number, word, "_", tag, *"______"]) + "\n"


CONLLU = (
    "# text = #\tcafé\n"
    + conllu("1-2", "#café", "_")
    + conllu("1", "#", "SYM")
    + conllu("2", "café", "NOUN")
    + conllu("2.1", "is", "AUX")
    + "\n# sent_id = 2\n"
    + conllu("1", '"', "PUNCT")
    + conllu("2", "#", "SYM")
)


def read(folder, data):
    (folder / "corpus").write_bytes(data)
    return tagger["read_sentences"](folder / "corpus")


@pytest.mark.parametrize("text", [TABS, CONLLU], ids=["tabs", "conllu"])
def test_both_formats_are_read_however_they_were_saved(tmp_path, text):
    windows = text.replace("\n", "\r\n").encode("utf-8-sig")
    decomposed = text.replace("é", "e\u0301").encode()
    for data in (text.encode(), gzip.compress(text.encode(), mtime=0), windows, decomposed):
        assert read(tmp_path, data) == SENTENCES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\tDET\ncat NOUN\n", "line 2: expected 2 columns separated by tabs, got 1"),
        (b"a\tDET\n#\n", "line 2: expected 2 columns"),
        (b"a\tDET\n\ncaf\xe9\tNOUN\n", "line 3: not UTF-8"),
        (b'"a"\t"DET"\n', 'line 1: "DET" is quoted'),
        (conllu("1", "a", "_").encode(), "line 1: no word or no tag"),
        (conllu("1", "a", "DET").encode() + b"2\tcat\n", "line 2: expected 10 columns"),
        (gzip.compress(b"a\tDET\n", mtime=0)[:-4], "corpus: Compressed file ended"),
        (b"# only a comment\n", "no tagged words"),
    ],
)
def test_a_bad_file_is_an_error_that_says_where(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data)


def test_a_missing_file_ends_the_program_with_a_message(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        tagger["main"]([str(tmp_path / "absent.tsv")])
    assert "absent.tsv: No such file" in capsys.readouterr().err


@pytest.mark.filterwarnings("error:padless.scan")
def test_the_crf_against_every_path():
    crf, rows = tagger["CRF"](3), [torch.randn(n, 3) for n in (4, 1, 3)]
    moves, loss, best = crf.transitions.detach().normal_(std=2), 0, []
    for row in rows:
        paths = torch.tensor(list(itertools.product(range(3), repeat=len(row))))
        scores = row[range(len(row)), paths].sum(1) + moves[paths[:, :-1], paths[:, 1:]].sum(1)
        best.append(paths[scores.argmax()])
        loss -= scores.log_softmax(0).max() / 8
    assert torch.equal(crf.decode(Ragged.from_list(rows)), torch.cat(best))
    torch.testing.assert_close(crf.loss(Ragged.from_list(rows), Ragged.from_list(best)), loss)


@pytest.mark.parametrize("flags", [[], ["--crf"]], ids=str)
def test_it_learns_tags_that_depend_on_the_context(tmp_path, capsys, flags):
    path = tmp_path / "corpus.tsv"
    path.write_text("we\tPRON\nwalk\tVERB\n\nthe\tDET\nlong\tADJ\nwalk\tNOUN\n\n" * 40)
    tagger["main"]([str(path), "--epochs", "4", *flags])
    assert "epoch 4: test accuracy 100.00%" in capsys.readouterr().out
