"""Clusters of real processes, and what happens when one dies, freezes or disagrees."""

import functools
import json
import signal
import subprocess
import sys
import tempfile
from datetime import timedelta

import pytest
import rank_programs as programs
import torch
import torch.distributed as dist
from ranks import PATIENCE, launch, succeeded
from torch.testing import assert_close

from padless.distributed import Cluster, ClusterError

STEPS = 6


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The checkpoint and the final state of a run of 2 trainers and 2 servers."""
    path = tmp_path_factory.mktemp("undisturbed")
    first, second, *_ = succeeded(launch(4, programs.on_trainers, 2, programs.train, STEPS, path))
    assert_identical(first, second)
    return path, first[1]


def test_two_trainers_and_two_servers_match_one_process_on_the_combined_batch(undisturbed):
    _, expected = programs.train(Cluster.local(), STEPS)
    assert_close(undisturbed[1], expected)


@pytest.mark.parametrize(
    ("way", "servers"),
    [(programs.on_trainers, 0), *[(programs.as_if_on_several_hosts, count) for count in (0, 2)]],
)
def test_where_the_shards_are_changes_no_bit(undisturbed, way, servers):
    for _, state in succeeded(launch(2 + servers, way, servers, programs.train, STEPS))[:2]:
        assert_identical(state, undisturbed[1])


@pytest.mark.integration
@pytest.mark.parametrize("death", programs.DEATHS)
def test_a_run_that_is_killed_and_restarted_ends_bit_identical(undisturbed, tmp_path, death):
    outcomes = launch(4, programs.train_and_die, tmp_path, death)
    assert outcomes.pop(programs.DEATHS[death][0]) == -signal.SIGKILL
    for outcome in outcomes:
        assert isinstance(outcome, ClusterError)
        assert "another rank has died" in str(outcome)

    outcomes = succeeded(launch(4, programs.on_trainers, 2, programs.train, STEPS, tmp_path))
    resumed_at, state = outcomes[0]
    assert resumed_at == 2
    assert_identical(state, undisturbed[1])
    assert len(list(tmp_path.iterdir())) == 2  # the manifest, and its folder alone


@functools.cache
def bounded_run(servers, staleness):
    with tempfile.TemporaryDirectory() as path:
        run = (programs.on_trainers, servers, programs.train_bounded, path, staleness)
        return succeeded(launch(2 + servers, *run))[0][1]


@pytest.mark.parametrize("staleness", [None, 1])
def test_policies_and_overlap_give_the_same_bits_wherever_the_shards_are(staleness):
    assert bounded_run(1, staleness)["counts"].count_nonzero() == 4  # all but deletions
    assert_identical(bounded_run(0, staleness), bounded_run(1, staleness))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("death", "staleness"), list(zip(programs.BOUNDED_DEATHS, [1, None, None, 1, 1], strict=True))
)
def test_a_kill_in_a_delta_a_compaction_or_an_eviction_changes_no_bit(tmp_path, death, staleness):
    last_saved, rank, *_ = programs.BOUNDED_DEATHS[death]
    outcomes = launch(4, programs.train_bounded_and_die, tmp_path, staleness, death)
    assert outcomes.pop(rank) == -signal.SIGKILL
    for outcome in outcomes:
        assert isinstance(outcome, ClusterError)
        assert "another rank has died" in str(outcome)

    run = (programs.on_trainers, 3, programs.train_bounded, tmp_path, staleness)
    resumed_at, state = succeeded(launch(5, *run))[0]
    assert resumed_at == last_saved or (last_saved is None and 0 < resumed_at < 12)
    assert_identical(state, bounded_run(1, staleness))


def test_resharding_from_two_to_three_to_one_changes_nothing(undisturbed, tmp_path):
    path, final = undisturbed
    expected = {key: value for key, value in final.items() if key not in ("head", "served")}
    assert_identical(succeeded(launch(4, programs.reshard, path, tmp_path))[0], expected)
    tables = json.loads((tmp_path / "manifest.json").read_text())["tables"]
    assert [len(table["files"]) for table in tables] == [3] * 4

    cluster = Cluster.local()
    cluster.load(tmp_path)
    assert_identical(programs.contents(cluster), expected)
    # Training goes on from there as it would have from the original.
    ours = programs.train(Cluster.local(), STEPS + 1, tmp_path)
    assert_identical(ours, programs.train(Cluster.local(2), STEPS + 1, path))


@pytest.mark.parametrize("full_rank", [1, 3], ids=["trainer", "server"])
def test_a_full_disk_or_a_bad_file_on_one_rank_loses_nothing(tmp_path, full_rank):
    outcomes = succeeded(launch(4, programs.fail_to_save_and_load, tmp_path, full_rank))
    assert outcomes == ["checked", "checked", None, None]


@pytest.mark.parametrize(("rank", "shared_memory"), [(1, True), (2, False)])
def test_a_frozen_rank_gives_the_others_an_error_after_the_timeout(rank, shared_memory):
    outcomes = launch(3, programs.freeze, rank, 4, shared_memory, frozen=[rank])
    del outcomes[rank]
    messages, seconds = zip(*succeeded(outcomes), strict=True)
    # Once one rank has given up, another may see that first.
    assert any("frozen, or was busy for over the timeout of 4 s" in each for each in messages)
    assert all("Restart every rank" in each for each in messages)
    assert max(seconds) < PATIENCE / 4


def test_calls_that_disagree_are_an_error_on_every_rank():
    for errors in succeeded(launch(3, programs.disagree)):
        assert len(errors) == len(programs.DISAGREEMENTS) + 1
        assert all("calls disagree. Rank 0 made" in message for message in errors.values())
        assert '"lookup"' in errors["a missed lookup"]
        assert '"step"' in errors["a missed lookup"]


@pytest.fixture(scope="module")
def assorted_by_transport():
    return succeeded(launch(4, programs.assorted))[0]


@pytest.fixture(params=["shared memory", "sockets"])
def assorted(request, assorted_by_transport):
    return assorted_by_transport[request.param]


def test_trainers_with_uneven_data_finish_and_are_averaged(assorted):
    assert assorted[0][0] == {0: -1, 1: -0.5, 2: -0.5, 100: -1.5, 101: -0.5, 200: -0.5}


def test_bytes_follow_the_distinct_ids(assorted):
    headers = 4 * 3 * 256  # a step is four exchanges, each with three other ranks
    for (_, distinct), (sent, received) in assorted[0][1].items():
        assert sent == headers + distinct * (2 * 8 + 16 * 4)
        assert received == headers + distinct * 16 * 4


def test_tables_of_different_dtypes_share_a_message(assorted):
    assert_close(assorted[1], programs.mixed_dtypes(Cluster.local()))


def test_threads_of_each_trainer_get_the_right_rows(assorted):
    assert assorted[0][2]


def test_overlap_and_clipping_average_over_trainers_with_uneven_data(assorted):
    assert assorted[0][3] == ([0, 0, -1, -2], -3, 1 + 1.5 + 0.5)


def test_the_timeout_of_the_process_group_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), timedelta(minutes=30), 1, 0)
    try:
        with Cluster.from_process_group() as cluster:
            assert cluster._engine._timeout == 1800
    finally:
        dist.destroy_process_group()


SCRIPT = """
import sys, torch, torch.distributed as dist
from padless.distributed import Cluster

dist.init_process_group("gloo", sys.argv[1], world_size=2, rank=int(sys.argv[2]))
cluster = Cluster.from_process_group(servers=1)
if cluster.is_server:
    cluster.serve()
else:
    cluster.embedding("item", 2)(torch.arange(3))
dist.destroy_process_group()
"""


def test_a_trainer_that_just_exits_lets_its_server_return(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", SCRIPT, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.gpu
def test_a_trainer_on_a_gpu_matches_one_on_the_host():
    def train(device):
        cluster = Cluster.local(2)
        layer = cluster.embedding_bag("item", 8, "first", lr=0.1).to(device)
        output = layer(torch.tensor([[2**40, 1], [3, 2**40]], device=device))
        assert output.device.type == device
        output.sin().sum().backward()
        cluster.step()
        return programs.contents(cluster)

    assert_close(train("cuda"), train("cpu"))
