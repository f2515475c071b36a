"""Other libraries' trainers, and the recipes of docs/trainers.md."""

import os

import pytest
import torch
import wrapped
from ranks import launch, succeeded
from support import assert_near
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset
from wrapped import Tagger

import padless
from padless import Ragged

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]

ROWS = [{"ids": [1 + i] * (1 + i % 3), "labels": i % 2} for i in range(7)]
IDS, LABELS = padless.collate(ROWS).values()


class Classifier(Tagger):
    def forward(self, ids, labels=None):
        logits = padless.pool(super().forward(ids), "last")
        if labels is None:
            return logits
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.fixture(scope="module")
def recipes():
    pytest.importorskip("transformers")
    return wrapped.recipes("py")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)


def after_one_step(clip):
    """The weights after a step of SGD on all the rows, with dense gradients."""
    model = Classifier()
    model(IDS, LABELS)["loss"].backward()
    clip(model.parameters(), 1e-3)
    torch.optim.SGD(model.parameters(), lr=100).step()
    return model.state_dict()


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback")
def test_fsdp_and_ddp_train_a_model_that_takes_and_returns_a_ragged():
    expected = wrapped.trained_alone()
    for found in succeeded(launch(2, wrapped.under_each_wrapper)):
        assert len(found) == 6
        for name, (dtype, weights) in found.items():
            assert dtype == torch.float32, name
            error = 2e-2 if "bfloat16" in name else 1e-5
            assert_close(dict(weights), dict(expected), rtol=0, atol=error, msg=name)


def lightning_trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return pytest.importorskip("lightning").Trainer(
        max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet, **options
    )


@pytest.mark.parametrize("record", [lambda x: x, lambda x: (x, 0), lambda x: {"x": x, "y": 0}])
def test_lightning_weights_a_logged_metric_by_rows(record):
    class Model(pytest.importorskip("lightning").LightningModule):
        def validation_step(self, batch, index):
            self.log("mean", 4.0 * index)

    loader = DataLoader([record(x) for x in ([1], [], [1], [1] * 9)], 3, collate_fn=padless.collate)
    assert lightning_trainer().validate(Model(), loader, verbose=False) == [{"mean": 1.0}]


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)]
)
def test_lightning_casts_a_ragged_of_any_depth(precision, dtype):
    class Model(pytest.importorskip("lightning").LightningModule):
        def predict_step(self, batch):
            return batch

    rows = [{"ids": [3, 2**40], "x": Ragged.from_list([[1.0], [2.0, 3.0]])}] * 2
    loader = DataLoader(rows, 2, collate_fn=padless.collate)
    (batch,) = lightning_trainer(precision=precision).predict(Model(), loader)
    assert (batch["x"].dtype, batch["x"].tolist()) == (dtype, [[[1], [2, 3]]] * 2)
    assert (batch["ids"].dtype, batch["ids"].tolist()) == (torch.int64, [[3, 2**40]] * 2)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightning_clips_sparse_gradients(algorithm):
    class Model(pytest.importorskip("lightning").LightningModule):
        def training_step(self, batch):
            return self.inner(**batch)["loss"]

        def configure_optimizers(self):
            return padless.optim.SGD(self.parameters(), lr=100)

    model = Model()
    model.inner = Classifier(sparse=True)
    trainer = lightning_trainer(gradient_clip_val=1e-3, gradient_clip_algorithm=algorithm)
    trainer.fit(model, DataLoader(ROWS, len(ROWS), collate_fn=padless.collate))
    clip = getattr(torch.nn.utils, f"clip_grad_{algorithm}_")
    assert_close(model.inner.state_dict(), after_one_step(clip))


def test_device_transfer(recipes):
    moves = [
        pytest.importorskip("lightning.fabric.utilities").move_data_to_device,
        pytest.importorskip("accelerate.utils").send_to_device,
        recipes["to_device"],
    ]
    for move in moves:
        ids = move({"ids": IDS, "labels": LABELS}, "meta")["ids"]
        assert (ids.values.is_meta, ids.offsets.is_meta) == (True, True)


def test_accelerate_streams_casts_and_gathers(recipes):
    accelerator = recipes["make_accelerator"](cpu=True, mixed_precision="bf16")
    loader = DataLoader(Stream(), 4, collate_fn=padless.collate)
    model, loader = accelerator.prepare(Tagger(), loader)
    found = torch.cat([recipes["gather_rows"](accelerator, model(x["ids"])) for x in loader])
    assert (found.dtype, found.lengths.tolist()) == (torch.float32, IDS.lengths.tolist())
    assert_near(found.values, Tagger()(IDS).values, 2e-2)


def hf_trainer(kind, path, model, rows, optimizer=None, **options):
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True} | options
    arguments = pytest.importorskip("transformers").TrainingArguments(
        str(path), max_steps=1, per_device_eval_batch_size=2, save_strategy="no", **options
    )
    return kind(model, arguments, padless.collate, rows, optimizers=(optimizer, None))


@pytest.mark.parametrize(("limit", "in_backward"), [(1e-3, False), (0, False), (0, True)])
def test_the_hf_trainer_trains_sparse_tables(recipes, tmp_path, limit, in_backward):
    model, options = Classifier(sparse=True), {"accelerator_config": {"dispatch_batches": False}}
    optimizer = padless.optim.SGD(model.parameters(), lr=100, step_in_backward=in_backward)
    options["max_grad_norm"] = limit
    hf_trainer(recipes["Trainer"], tmp_path, model, Stream(), optimizer, **options).train()
    expected = after_one_step(torch.nn.utils.clip_grad_norm_ if limit else lambda *_: None)
    assert_close(model.state_dict(), expected)


def test_the_hf_trainer_evaluates_and_predicts_a_tagger(recipes, tmp_path):
    class Model(Tagger):
        def forward(self, ids, labels):
            logits = super().forward(ids)
            return {"loss": functional.cross_entropy(logits, labels), "logits": logits}

    rows = [{"ids": row["ids"], "labels": [1] * len(row["ids"])} for row in ROWS]
    batch = padless.collate(rows)
    expected = Model()(**batch)
    plain = hf_trainer(recipes["Trainer"], tmp_path, Model(), rows)
    loss = Model()(**padless.collate(rows[:2]))["loss"].item()
    assert plain.evaluate(rows[:2])["eval_loss"] == pytest.approx(loss)

    found = hf_trainer(recipes["RaggedTrainer"], tmp_path, Model(), rows).predict(rows)
    assert_near(torch.from_numpy(found.predictions), expected["logits"].to_padded(-100))
    assert found.label_ids.tolist() == batch["labels"].to_padded(-100).tolist()


def test_skorch_fits_and_predicts():
    net = pytest.importorskip("skorch").NeuralNet(
        Classifier,
        torch.nn.CrossEntropyLoss,
        lr=100,
        max_epochs=1,
        verbose=0,
        train_split=None,
        predict_nonlinearity=None,
        iterator_train__collate_fn=padless.collate,
        iterator_valid__collate_fn=padless.collate,
    )
    data = torch.utils.data.Subset([tuple(row.values()) for row in ROWS], range(len(ROWS)))
    net.fit(data)
    assert_close(net.module_.state_dict(), after_one_step(lambda *_: None))
    assert_near(torch.from_numpy(net.predict(data)), net.module_(IDS))
