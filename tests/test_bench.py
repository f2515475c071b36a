"""The benchmark as a tool. Nothing here asserts a speed."""

import json
import sys

import pytest
import torch

from padless.bench import __main__ as bench
from padless.bench import drop_in, linear_cross_entropy
from padless.bench._harness import check_agreement
from padless.bench._next_item import Histories
from padless.bench._workloads import read_lengths

QUICK = ["--seconds", "0.001", "--hidden", "8"]


def test_it_times_a_users_lengths_and_writes_json_and_a_chart(tmp_path, capsys):
    lengths, results, chart = (tmp_path / name for name in ("lengths", "out.json", "out.svg"))
    lengths.write_text("3\n0\n7\n")
    files = ["--lengths", str(lengths), "--json", str(results), "--chart", str(chart)]
    bench.main(["recurrent", *QUICK, *files])

    saved = json.loads(results.read_text())
    first = saved["rows"][0]
    assert saved["machine"]["torch"] == torch.__version__
    assert first["name"] == "yours LSTM"
    assert set(first["ms"]) == {"padless", "packed", "padded", "bucketed"}
    ours = first["ms"].pop("padless")
    assert first["speedup"] == pytest.approx(min(first["ms"].values()) / ours)
    assert f"{first['speedup']:.2f}x" in capsys.readouterr().out
    assert "yours GRU" in chart.read_text()


@pytest.mark.parametrize(
    "suite", ["recurrent_options", "packing", "block_lstm", "linear_topk", "int8_tables"]
)
def test_other_suites_take_a_users_sizes(suite, capsys):
    bench.main([suite, *QUICK, "--batch", "3", "--length", "4", "--inputs", "5"])
    assert "yours" in capsys.readouterr().out


def test_the_scan_suite_takes_a_users_sizes(monkeypatch, capsys):
    monkeypatch.setattr("padless.bench.scan.peak_megabytes", lambda *_: "")
    bench.main(["scan", *QUICK, "--batch", "3", "--length", "4", "--inputs", "5"])
    output = capsys.readouterr().out
    assert "yours minGRU" in output
    assert "yours LSTM proj_size=4" in output


@pytest.mark.integration
@pytest.mark.parametrize("lengths", ["3\n3\n", "3\n0\n5\n"], ids=["equal", "ragged"])
def test_frozen_layers_are_timed_in_both_dtypes(tmp_path, capsys, cpu_kernels, lengths):
    (path := tmp_path / "lengths.txt").write_text(lengths)
    bench.main(["serving", *QUICK, "--lengths", str(path)])
    shown = capsys.readouterr().out
    assert all(table in shown for table in ("Frozen in float32", "LSTM in int8", "GRU in int8"))


def test_the_torch_back_end_is_timed_on_a_users_sizes(capsys):
    bench.main(["torch_backend", *QUICK, "--batch", "3", "--length", "4"])
    assert "yours GRU" in capsys.readouterr().out


def test_the_suites_of_fixed_sizes_run(monkeypatch, capsys):
    monkeypatch.setattr("padless.bench.along_rows.ITEMS", 100)
    monkeypatch.setattr("padless.bench.group.LOGS", {"few": 200})
    bench.main(["along_rows", "group", "--seconds", "0.001"])
    output = capsys.readouterr().out
    assert "cumsum, one row, width 16" in output
    assert "few events" in output


def test_the_loss_suite_times_a_full_and_a_sampled_softmax(monkeypatch, capsys):
    suite = linear_cross_entropy
    monkeypatch.setattr(suite, "LOSSES", [suite.Loss("few", 9, 50, 4, negatives=5)])
    monkeypatch.setattr(suite, "peak_megabytes", lambda prepare, device: prepare()() and "7")
    flags = ["--batch", "3", "--length", "4", "--rows", "20", "--workloads", "few"]
    bench.main(["linear_cross_entropy", *QUICK, *flags])
    output = capsys.readouterr().out
    assert all(word in output for word in ("few", "yours", "chunked by hand", "extra MB"))


def test_a_whole_step_agrees_with_its_peers_and_is_timed(monkeypatch, capsys):
    few = Histories("few", torch.tensor([3, 9, 1, 130]), items=50)
    monkeypatch.setattr("padless.bench.gru4rec.HISTORIES", [few])
    bench.main(["gru4rec", "--seconds", "0.001"])
    output = capsys.readouterr().out
    assert all(word in output for word in ("few", "torch's loss", "chunked by hand"))


def test_a_missing_peer_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    bench.main(["recurrent", *QUICK, "--batch", "2", "--length", "2"])
    output = capsys.readouterr().out
    assert "ONNX Runtime" in output
    assert "skipped: not installed" in output


@pytest.mark.parametrize("ours", [1.01, float("nan")])
def test_results_that_differ_are_not_timed(ours):
    with pytest.raises(RuntimeError, match="LSTM: padless differs from its peer"):
        check_agreement("LSTM", torch.tensor([ours]), torch.ones(1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lengths_as_people_save_them(tmp_path, encoding):
    (path := tmp_path / "lengths").write_bytes(
        'length\r\n 3\r\n"0"\r\n12.0\r\n\r\n'.encode(encoding)
    )
    assert read_lengths(path).tolist() == [3, 0, 12]


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        ("3\n-1\n", [], "line 2: expected one length, got '-1'"),
        ("1,200\n", [], "line 1: expected one length, got '1,200'"),
        ("1.000\n", [], "line 1: expected one length, got '1.000'"),
        ("3\nn/a\n", [], "line 2: expected one length, got 'n/a'"),
        ("length\nNaN\n3\n", [], "line 2: expected one length, got 'NaN'"),
        ("", [], "holds no length above 0"),
        ("3", ["--batch", "2"], "leave out --batch"),
        ("3", ["--hidden", "0"], "invalid positive value: '0'"),
        ("3", ["--device", "cuda:99"], "--device is cuda:99"),
        ("3", ["--chart", "out.txt"], "got out.txt"),
        ("3", ["lstm"], "no suite is named 'lstm'"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, capsys, text, args, message):
    (path := tmp_path / "lengths").write_text(text)
    with pytest.raises(SystemExit):
        bench.main([*args, "--lengths", str(path)])
    assert message in capsys.readouterr().err


def test_each_kind_of_layer_is_timed_beside_torchs(monkeypatch, capsys):
    smallest = {case.name: case for case in reversed(drop_in.CASES)}
    monkeypatch.setattr(drop_in, "CASES", list(smallest.values()))
    bench.main(["drop_in", "--seconds", "0.001"])
    output = capsys.readouterr().out
    assert all(output.count(f"| {name}, ") == 2 for name in smallest)
