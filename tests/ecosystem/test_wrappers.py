"""Wrappers find a Ragged's tensors by the ways in which they walk a dataclass."""

import copy
import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from wrapped import Block, Tagger, recipes

import padless
from padless import Ragged

ROWS = [[[1.0], [2.0, 3.0]], [], [[4.0]]]


def nested():
    return Ragged.from_list(ROWS, ragged_dims=2)


def test_replacing_a_field_checks_it():
    batch = Ragged.from_list([[1, 2], [3]])
    assert [field.name for field in dataclasses.fields(batch)] == ["values", "offsets"]
    doubled = dataclasses.replace(batch, values=2 * batch.values)
    assert doubled.tolist() == [[2, 4], [6]]
    assert doubled.offsets is batch.offsets
    with pytest.raises(ValueError, match="offsets"):
        dataclasses.replace(batch, values=torch.ones(2))


def test_only_a_copy_that_shares_its_fields_can_be_assigned_and_only_once():
    batch = Ragged.from_list([[1, 2], [3]])

    def shared():
        return copy.deepcopy(batch, {id(x): x for x in (batch.values, batch.offsets)})

    other = shared()
    other.values, other.offsets = batch.values + 1, torch.tensor([0, 0, 3])
    assert (other.tolist(), batch.tolist()) == ([[], [2, 3, 4]], [[1, 2], [3]])
    assert other.to_padded().shape == (2, 3)
    for closed in (other, batch, copy.copy(batch), copy.deepcopy(batch)):
        with pytest.raises(AttributeError, match="values are read-only"):
            closed.values = batch.values
    with pytest.raises(ValueError, match="hold 3 items, but values has 2"):
        shared().values = torch.ones(2)
    with pytest.raises(ValueError, match="offsets"):
        shared().offsets = torch.tensor([0, 9, 3])


def test_a_deep_copy_shares_no_memory():
    batch = nested()
    copied = copy.deepcopy(batch)
    batch.flat_values.zero_()
    assert copied.tolist() == ROWS


def test_collate_takes_a_ragged_as_a_row_and_not_as_a_record():
    assert padless.collate(list(nested())).tolist() == ROWS


def test_checkpointing_takes_and_returns_a_ragged():
    values = torch.randn(4, 2, requires_grad=True)
    batch, lstm = Ragged.from_lengths(values, [3, 0, 1]), padless.nn.LSTM(2, 3)
    found = [
        torch.autograd.grad(output.values.sum(), [values, *lstm.parameters()])
        for output, _ in (lstm(batch), checkpoint(lstm, batch, use_reentrant=False))
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_the_recipe_for_reentrant_checkpointing():
    found = []
    for run in (Block.__call__, recipes()["checkpointed"]):
        model = Tagger()
        run(model.block, model.items(Ragged.from_list([[1, 2], [3]]))).values.sum().backward()
        found.append([model.items.weight.grad, *(p.grad for p in model.block.parameters())])
    torch.testing.assert_close(*found)


def test_the_recipe_for_data_parallel():
    ids, model = Ragged.from_list([[1, 2, 3], [], [4], [5]]), recipes()["Unpadded"](Tagger())
    # What DataParallel does with two devices.
    halves = map(model, ids.to_padded().chunk(2), ids.lengths.chunk(2))
    torch.testing.assert_close(torch.cat(list(halves)), model.model(ids).to_padded())
