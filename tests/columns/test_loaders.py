"""However a model is saved and loaded, each word keeps its row."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

from padless import columns as fc

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

BATCH = {"k": ["cat", "dog"]}


def words(vocabulary, table=None):
    column = fc.categorical_column_with_vocabulary_list("k", vocabulary)
    return fc.DenseFeatures([fc.embedding_column(column, 1, initializer=table)])


def trained():
    return nn.Sequential(words(["cat", "dog"], torch.tensor([[1.0], [10.0]])))


def fresh(device="cpu", vocabulary=("dog", "cat")):
    with torch.device(device):
        return nn.Sequential(words(vocabulary))


def check(model):
    assert model(BATCH).tolist() == [[1], [10]]


def copy_in_place(model, state):
    for key, value in model.state_dict().items():
        value.data.copy_(state[key])


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: fc.DenseFeatures.from_state_dict(model.state_dict(), "0."),
        lambda model: model[0].replace_columns(lambda column: column),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_writing_into_the_state_dict(use):
    copy_in_place(model := fresh(), trained().state_dict())
    check(use(model))


def test_an_encoder_that_was_handed_out_earlier_follows():
    model = fresh()
    encode = model[0].encode
    copy_in_place(model, trained().state_dict())
    assert model(pickle.loads(pickle.dumps(encode))(BATCH)).tolist() == [[1], [10]]


def test_an_export_follows():
    first, second = (nn.Sequential(words(ids)) for ids in ([4, 5], [5, 4]))
    copy_in_place(second, first.state_dict())
    batch = {"k": torch.tensor([4, 5])}
    assert torch.equal(torch.export.export(second, (batch,)).module()(batch), first(batch))


def test_other_columns_written_in_place_are_refused_on_every_call():
    first, second = (
        fc.DenseFeatures([fc.bucketized_column(fc.numeric_column("x"), [edge])]) for edge in (1, 2)
    )
    own = copy.deepcopy(second.state_dict())
    copy_in_place(second, first.state_dict())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"boundaries is \[2.0\] but was \[1.0\]"):
            second({"x": [1.5]})
    second.load_state_dict(own)
    assert second({"x": [1.5]}).tolist() == [[1, 0]]


def test_building_on_the_meta_device():
    assigned, emptied = fresh("meta"), fresh("meta").to_empty(device="cpu")
    assigned.load_state_dict(trained().state_dict(), assign=True)
    emptied.load_state_dict(trained().state_dict())
    check(assigned.to("cpu"))
    check(emptied)

    saved = fc.DenseFeatures([fc.numeric_column("x")]).state_dict()
    layer = fc.DenseFeatures([fc.numeric_column("x")], device="meta")
    layer.load_state_dict(saved, assign=True)
    assert layer({"x": [3]}).tolist() == [[3]]


def test_safetensors(tmp_path):
    safetensors.torch.save_model(trained(), tmp_path / "model")
    safetensors.torch.load_model(model := fresh(), tmp_path / "model")
    check(model)
    safetensors.torch.save_file(trained().state_dict(), tmp_path / "file")
    (model := fresh()).load_state_dict(safetensors.torch.load_file(tmp_path / "file"))
    check(model)


def test_a_state_dict_that_was_cast_or_averaged():
    state = trained().state_dict()
    for change in (torch.Tensor.bfloat16, lambda value: sum([value / 3] * 3)):
        (model := fresh()).load_state_dict({key: change(value) for key, value in state.items()})
        torch.testing.assert_close(model(BATCH), trained()(BATCH))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_moving_averages(use_buffers):
    model, average = trained(), swa_utils.get_ema_multi_avg_fn(0.9)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=use_buffers)
    by_hand = copy.deepcopy(model)
    for decay in (0.9, 0.99, 0.999, 0.9998):  # some of which round bytes down
        averaged.update_parameters(model)
        for ours, theirs in zip(*(m.state_dict().values() for m in (by_hand, model)), strict=True):
            ours.copy_(decay * ours + (1 - decay) * theirs)
    for each in (averaged.module, by_hand):
        (loaded := fresh()).load_state_dict(each.state_dict())
        torch.testing.assert_close(loaded(BATCH), model(BATCH))


@pytest.mark.integration
def test_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as helpers

    dcp.save(trained().state_dict(), checkpoint_id=tmp_path)
    dcp.load((model := fresh()).state_dict(), checkpoint_id=tmp_path)
    check(model)

    # The recipe of docs/columns.md, for words whose lengths differ from the saved ones.
    state = (model := fresh(vocabulary=["a", "b"])).state_dict()
    for key, saved in dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata.items():
        if key.endswith("_extra_state"):
            state[key] = torch.empty(saved.size, dtype=torch.uint8)
    dcp.load(state, checkpoint_id=tmp_path)
    model.load_state_dict(state)
    check(model)

    options = helpers.StateDictOptions(full_state_dict=True)
    helpers.set_model_state_dict(model := fresh(), state, options=options)
    check(model)


@pytest.mark.integration
@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
def test_accelerate(tmp_path, device_map):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True).save_model(trained(), tmp_path)
    with accelerate.init_empty_weights():
        model = fresh()
    if device_map is None:
        accelerate.load_checkpoint_in_model(model := fresh(), str(tmp_path))
    else:
        model = accelerate.load_checkpoint_and_dispatch(model, str(tmp_path), device_map)
    check(model)


@pytest.mark.integration
@pytest.mark.parametrize("vocabulary", [["dog", "cat"], ["a", "b"]])
def test_hugging_face(tmp_path, vocabulary):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PreTrainedConfig):
        model_type = "toy"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config, vocabulary):
            super().__init__(config)
            self.features = words(vocabulary, torch.tensor([[1.0], [10.0]]))
            self.post_init()

    Model(Config(), ["cat", "dog"]).save_pretrained(tmp_path)
    for dtype in (torch.float32, torch.bfloat16):
        check(Model.from_pretrained(tmp_path, vocabulary, dtype=dtype).features)


@pytest.mark.integration
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.features = make()

    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(Model(trained))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    check(Model.load_from_checkpoint(tmp_path / "model.ckpt", make=fresh).features)
