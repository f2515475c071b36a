"""Offsets that the host has seen are compared without a copy from their device."""

from unittest import mock

import pytest
import torch

from padless import Ragged
from padless.ops.segments import _checks

DEVICE = "cuda" if torch.cuda.is_available() else "meta"


def moved(lengths):
    return Ragged.from_lengths(torch.ones(sum(lengths)), lengths).to(DEVICE)


def is_left_to_the_device(first, other):
    with mock.patch.object(_checks, "check_contents") as check:
        first + other
    return check.called


def test_only_offsets_known_to_be_equal_skip_the_check():
    first, other = moved([2, 1]), moved([2, 1])
    assert not is_left_to_the_device(first, other)
    assert is_left_to_the_device(first, moved([1, 2]))
    other.offsets[1] = 1
    assert is_left_to_the_device(first, other)
    with torch.inference_mode():
        assert is_left_to_the_device(first, moved([2, 1]))


def test_a_later_write_on_the_host_is_not_taken_for_the_devices():
    source = Ragged.from_lengths(torch.ones(3), [1, 2])
    other = source.to(DEVICE)
    source.offsets[1] = 2
    assert is_left_to_the_device(moved([2, 1]), other)


@pytest.mark.gpu
def test_indexing_on_a_gpu_leaves_its_offsets_known():
    batch = moved([3, 2])
    assert not is_left_to_the_device(batch[:, 1:], batch[:, :-1])
