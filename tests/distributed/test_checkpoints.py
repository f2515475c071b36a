"""Saving and loading in one process. test_processes.py has the crashes."""

import errno
import json
import os
import re
import shutil
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import after_first_call, assert_same_tables, rewrite
from rank_programs import contents
from torch.testing import assert_close

from padless.distributed import CheckpointError, Cluster, _checkpoint, _files, _manifest, _shard

SAMPLE = Path(__file__).parent / "checkpoint_v1"


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_the_committed_sample_opens_and_trains_on(shards):
    """Every later release must pass this. Add a sample for a new version; never remake this one."""
    cluster = Cluster.local(shards)
    extra = cluster.load(SAMPLE)
    assert extra.pop("bias").tolist() == [0.5]
    assert extra == {"epoch": 3, "shape": (2, None), 7: [b"\xff", 1.5]}
    assert cluster.steps == 1

    item, shop = cluster.embedding("item", 2), cluster.tables["shop"]
    ids = [-3, 5, 8, 2**40 + 5]
    assert item.table.ids().tolist() == ids
    assert item.table.read(ids).tolist() == [[0.5, 1.5], [2.5, 3.5], [7, 8], [5, 6]]
    assert item.table.read(ids, "sum").tolist() == [[1, 1], [4, 4], [0, 0], [0, 0]]
    assert item.table.read([99]).tolist() == [[-0.6994404196739197, 1.2042067050933838]]
    assert (shop.dtype, shop.read([1]).item()) == (torch.bfloat16, 9)

    (item(torch.tensor([5])) * 1.5).sum().backward()
    cluster.step()
    assert_close(item.table.read([5]), torch.tensor([[2.2, 3.2]]))  # 0.5 * 1.5 / sqrt(4 + 1.5**2)


def trained(shards, seed=0):
    cluster = Cluster.local(shards, seed)
    cluster.embedding("unused", 3)
    for optimizer in ("adam", "rowwise_adagrad"):
        layer = cluster.embedding(f"a/../{optimizer}", 5, optimizer=optimizer, dtype=torch.float16)
        layer(torch.arange(-500, 500) * 2**50).sin().sum().backward()
    cluster.step()
    return cluster


def test_many_small_files_load_on_any_number_of_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "FILE_BYTES", 10_000)
    monkeypatch.setattr(_shard, "SLICE", 0)
    cluster = trained(2)
    cluster.tables["unused"].lr = 0.25
    cluster.save(tmp_path / "new" / "folder")
    assert len(list(tmp_path.rglob("table1-*"))) == 6
    for shards in (1, 3, 20):
        other = trained(shards, seed=1)
        other.embedding("unused", 3)(torch.tensor([4])).sum().backward()  # both are undone
        assert other.load(str(tmp_path / "new" / "folder")) is None
        other.step()
        assert_same_tables(other, contents(cluster))
        assert other.tables["unused"].lr == 0.25
        assert torch.equal(other.tables["unused"].read([4]), cluster.tables["unused"].read([4]))


def test_extra_state_comes_back_as_it_was(tmp_path):
    tied = torch.randn(3, 2, requires_grad=True)
    tensors = [tied, tied.T, torch.get_rng_state(), torch.tensor(True), tied[:0].bfloat16()]
    tensors += [tied.detach().to_sparse(1), np.arange(4)[::-2], np.float32(2), np.float64(0.1)]
    plain = OrderedDict(
        {0: (2**80, -0.0, float("inf"), "é\udcff"), (1, "a"): Counter([3, 3]), None: [{5}, b"", {}]}
    )
    Cluster.local().save(tmp_path, {"tensors": tensors, "plain": plain})
    extra = Cluster.local().load(tmp_path)
    assert repr(extra["plain"]) == repr(plain)
    for actual, expected in zip(extra["tensors"], tensors, strict=True):
        assert type(actual) is type(expected)
        expected = expected.copy() if isinstance(expected, np.ndarray) else expected
        assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "checkpoint")


def check_refused(path, message):
    cluster = Cluster.local(3)
    cluster.embedding("item", 2)(torch.tensor([5, 42]))
    before = contents(cluster)
    with pytest.raises(CheckpointError, match=message):
        cluster.load(path)
    assert_same_tables(cluster, before)
    assert cluster.steps == 0


@pytest.mark.parametrize("pattern", ["manifest.json", "*/extra-*", "*/table0-0*", "*/table1-3*"])
def test_a_damaged_missing_or_foreign_file_is_refused_by_name(sample, pattern):
    (file,) = sample.glob(pattern)
    data = file.read_bytes()
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in (0, len(data) // 2, -2)]
    foreign = next(sample.glob("*/table0-3*")).read_bytes()
    for damaged in (b"", data[:-2], data + b"0", b"[]", b"[" * 10**5, foreign, *flipped):
        file.write_bytes(damaged)
        check_refused(sample, re.escape(str(file)))
    if file.name != "manifest.json":
        file.unlink()
        check_refused(sample, f"{re.escape(str(file))} is missing")


def test_no_checkpoint_is_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"manifest\.json"):
        Cluster.local().load(tmp_path / "nothing")


def first_file(manifest):
    return manifest["tables"][0]["files"][0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=3), "format version 3"),
        (lambda m: m.update(folder="../checkpoint/" + m["folder"]), "does not have the form"),
        (lambda m: first_file(m).update(file="../x.safetensors"), "does not have the form"),
        (lambda m: m["extra"][0].update(file="/x.safetensors"), "does not have the form"),
        (lambda m: m["tables"][0]["files"].pop(), "last bucket"),
        (lambda m: m["tables"].append(m["tables"][0]), "listed twice"),
        (lambda m: m["tables"][1].update(optimizer="lion"), "lion"),
        (lambda m: m["tables"][1].update(dim=2), "table1-00000.* not .* rows of dim 2"),
        (lambda m: first_file(m).update(m["tables"][0]["files"][1], buckets=[0, 32768]), "outside"),
        (lambda m: m.update(extra=[first_file(m)]), "table0-00000.* is damaged"),
        (lambda m: m["tables"].pop(0), "has no table 'item'"),
        (lambda m: m["tables"][0].update(dim=3), "as dim 3.* declared as dim 2"),
    ],
)
def test_a_manifest_that_is_wrong_despite_its_checksum_is_refused(sample, edit, message):
    rewrite(sample, edit)
    check_refused(sample, message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_may_be_laid_out_again(sample, encoding):
    file = sample / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4), encoding, newline="\r\n")
    assert Cluster.local().load(sample)["epoch"] == 3


def test_data_files_are_plain_safetensors():
    files = [safetensors.torch.load_file(file) for file in SAMPLE.glob("*/table0-*")]
    assert [sorted(tensors) for tensors in files] == [["ids", "sum", "weight"]] * 2


def test_a_full_disk_at_any_write_leaves_a_whole_checkpoint(sample, monkeypatch):
    cluster, before, sync = Cluster.local(2), sorted(sample.rglob("*")), os.fsync
    cluster.load(sample)

    def sync_until_full(descriptor):
        if not allowed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)
        allowed.pop()

    monkeypatch.setattr(os, "fsync", sync_until_full)
    for count in range(100):
        allowed = [None] * count
        with pytest.raises(OSError, match="No space left"):
            cluster.save(sample, "new")
        if Cluster.local().load(sample) == "new":  # only the sync after the rename failed
            break
        assert sorted(sample.rglob("*")) == before
    assert count > 8


def test_a_save_removes_only_its_own_old_folders(sample):
    (sample / "step-1-notes").mkdir()
    Cluster.local().save(sample)
    assert not list(sample.rglob("*.safetensors"))
    assert (sample / "step-1-notes").exists()

    (sample / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(CheckpointError, match="is not a checkpoint's"):
        Cluster.local().save(sample)
    assert "my web app" in (sample / "manifest.json").read_text()


def die_on_syncing(monkeypatch, suffix):
    sync = os.fsync

    def die(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(suffix):
            raise KeyboardInterrupt  # like a kill, this skips the clean-up
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", die)


@pytest.mark.parametrize("suffix", [".safetensors", "manifest.json"])
def test_killed_first_saves_do_not_pile_up_or_count_as_saved(tmp_path, monkeypatch, suffix):
    die_on_syncing(monkeypatch, suffix)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            trained(2).save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(FileNotFoundError):
        Cluster.local().load(tmp_path)


def test_a_lost_manifest_is_an_error_and_a_killed_save_leaves_its_rows(sample, monkeypatch):
    manifest = (sample / "manifest.json").rename(sample / "moved")
    check_refused(sample, r"manifest\.json is missing, but step-1-")
    die_on_syncing(monkeypatch, ".safetensors")
    with pytest.raises(KeyboardInterrupt):
        trained(1).save(sample)
    manifest.rename(sample / "manifest.json")
    assert Cluster.local().load(sample)["epoch"] == 3


@pytest.mark.parametrize(
    "dtype", ["float8_e8m0fnu", "float8_e4m3fnuz", "uint16", "uint64", "complex64", "complex128"]
)
def test_extra_tensors_of_any_dtype_come_back(tmp_path, dtype):
    saved = [torch.ones(shape).to(getattr(torch, dtype)) for shape in [(), (0, 2), (2, 3)]]
    Cluster.local().save(tmp_path, saved)
    for actual, expected in zip(Cluster.local().load(tmp_path), saved, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tolist() == expected.tolist()


def test_a_save_that_could_not_be_loaded_is_refused(sample):
    class Key(dict):
        __hash__ = object.__hash__

    cyclic = []
    cyclic.append(cyclic)
    outside = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    nested = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    for extra in (cyclic, {Key(): 1}, outside, nested):
        with pytest.raises((TypeError, ValueError), match="save: extra"):
            Cluster.local().save(sample, extra)
    cluster = Cluster.local()
    cluster.steps = 1.5
    with pytest.raises(TypeError, match="step must be an integer"):
        cluster.save(sample)
    assert Cluster.local().load(sample)["epoch"] == 3


@pytest.mark.parametrize(
    ("owner", "name", "loaded"), [(_manifest, "read", "new"), (_files, "read_tensors", "old")]
)
def test_a_load_survives_another_jobs_save(tmp_path, monkeypatch, owner, name, loaded):
    writer, reader = trained(2), Cluster.local()
    writer.save(tmp_path, "old")
    after_first_call(monkeypatch, owner, name, lambda: writer.save(tmp_path, "new"))
    assert reader.load(tmp_path) == loaded
    assert_same_tables(reader, contents(writer))
    writer.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_during_another_jobs_is_refused(tmp_path, monkeypatch):
    def intrude():
        with pytest.raises(CheckpointError, match="another job is saving"):
            Cluster.local().save(tmp_path, "second")

    after_first_call(monkeypatch, _files, "write_synced", intrude)
    trained(2).save(tmp_path, "first")
    assert Cluster.local().load(tmp_path) == "first"


def test_an_error_that_a_gpu_has_yet_to_report_stops_a_save(sample, monkeypatch):
    def report():
        raise IndexError("id 7 is out of range")

    monkeypatch.setattr(_checkpoint, "check_errors", report)
    with pytest.raises(IndexError, match="id 7"):
        trained(1).save(sample)
    assert Cluster.local().load(sample)["epoch"] == 3
