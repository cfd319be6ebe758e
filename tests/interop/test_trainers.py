"""Real Lightning and Accelerate runs on two ranks, and a Hugging Face tokenizer."""

import logging
import os
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

import shardflow as sf
from tests.support.ranks import run_ranks

ROWS = 37


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    columns = {"id": range(ROWS), "x": pa.array([n / ROWS for n in range(ROWS)], pa.float32())}
    pq.write_table(pa.table(columns | {"length": [1 + n * 5 % 4 for n in range(ROWS)]}), path, row_group_size=5)
    return str(path)


def batches(files, kind):
    records = sf.read_parquet(files).sharding_filter().shuffle()
    if kind == "filtered":
        records = records.filter(lambda record: record["id"] % 5 > 0)
    return (records.batch_by_tokens(24, "length") if kind == "by tokens" else records.batch(5)).collate()


def loss_of(model, batch):
    return (model(batch["x"][:, None])[:, 0] - 3 * batch["x"]).square().mean()


def fit(files, kind, folder, checkpoint=None, names_epoch=False):
    """The ids of each step, those of each validation run, and the final weights."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    steps, validated = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            loader = sf.DataLoader2(batches(files, kind), num_workers=int(kind == "filtered"))
            if names_epoch:
                loader.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
            return loader

        def val_dataloader(self):
            return sf.DataLoader2(sf.read_parquet(files).sharding_filter().batch(8).collate())

        def training_step(self, batch, index):
            steps.append((self.current_epoch, batch["id"].tolist()))
            return loss_of(self.layer, batch)

        def on_validation_start(self):
            validated.append([])

        def validation_step(self, batch, index):
            validated[-1] += batch["id"].tolist()
            self.log("loss", loss_of(self.layer, batch), batch_size=len(batch["id"]), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    class Launched(LightningEnvironment):
        creates_processes_externally, main_port = True, 0

    each_step = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    each_epoch = ModelCheckpoint(folder, "end-{step}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[Launched()],
        max_epochs=3,
        reload_dataloaders_every_n_epochs=int(kind == "by tokens"),
        num_sanity_val_steps=0 if checkpoint else 1,
        callbacks=[] if checkpoint else [each_step, each_epoch],
        enable_checkpointing=not checkpoint,
        **quiet,
    )
    torch.manual_seed(0)
    trainer.fit(model := Model(), ckpt_path=checkpoint)
    return steps, validated[0 if checkpoint else 1 :], [each.item() for each in model.parameters()]


@pytest.mark.parametrize("kind", ["counted", "filtered", "by tokens"])
def test_lightning_trains_validates_and_resumes_exactly_from_any_checkpoint(files, kind, tmp_path):
    def on_rank():
        import warnings

        warnings.simplefilter("ignore")
        steps, validated, weights = fit(files, kind, tmp_path)
        first, second = (sum(epoch <= last for epoch, _ in steps) for last in (0, 1))
        names = [f"step={step}" for step in (1, first - 1, first, first + 1, second - 1)] + [f"end-step={first}"]
        for name in names:
            # Between epochs Lightning loads no state, and with no length it takes a batch before it names the epoch.
            names_epoch = kind != "counted" and name.endswith(f"={first}")
            rest, _, resumed_weights = fit(files, kind, tmp_path, tmp_path / f"{name}.ckpt", names_epoch)
            assert rest == steps[int(name.partition("=")[2]) :], name
            assert resumed_weights == weights, name
        return steps, validated

    (steps, validated), (other_steps, other_validated) = run_ranks(2, on_rank, timeout=200)
    assert [epoch for epoch, _ in steps] == [epoch for epoch, _ in other_steps]
    epochs = [[n for epoch, ids in steps + other_steps if epoch == each for n in ids] for each in range(3)]
    assert [sorted(ids) for ids in epochs] == [[n for n in range(ROWS) if kind != "filtered" or n % 5]] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert [sorted(a + b) for a, b in zip(validated, other_validated, strict=True)] == [list(range(ROWS))] * 3


def test_a_look_at_the_first_batch_is_not_taken_for_a_trainer_that_reads_ahead():
    loader = sf.DataLoader2(sf.IterableWrapper(range(9)).filter(bool).batch(2))
    next(look := iter(loader))
    loader.sampler.set_epoch(0)
    assert next(iter(loader)) == [1, 2] and look
    loader.load_state_dict(loader.state_dict())
    assert next(iter(loader)) == [3, 4]


def accelerated(files, kind, folder, resume):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, sf.DataLoader2(batches(files, kind)))
    validation = sf.DataLoader2(sf.read_parquet(files).sharding_filter().batch(8).collate())
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder)
    steps, stats = [], sf.EpochStats()
    for epoch in range(resume, 3):
        for step, batch in enumerate(loader):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            steps.append((epoch, batch["id"].tolist()))
            if (epoch, step, resume) == (1, 1, False):
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        stats = sf.EpochStats()
        with torch.no_grad():
            for batch in validation:
                stats.update({"loss": loss_of(model, batch)}, weight=len(batch["id"]))
    loss = stats.reduce()["loss"]
    return steps, (loss.count, loss.mean), accelerator.num_processes


@pytest.mark.parametrize("kind", ["counted", "by tokens"])
def test_accelerate_trains_validates_and_resumes_exactly(files, kind, tmp_path):
    def on_rank():
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        steps, loss, processes = accelerated(files, kind, tmp_path, False)
        done = sum(epoch == 0 for epoch, _ in steps) + 2
        assert accelerated(files, kind, tmp_path, True) == (steps[done:], loss, dist.get_world_size())
        assert loss[0] == ROWS and processes == 2
        return steps

    steps = list(chain(*run_ranks(2, on_rank, timeout=200)))
    for each in range(3):
        assert sorted(n for epoch, ids in steps if epoch == each for n in ids) == list(range(ROWS))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_tokenizer_runs_in_map_batches(workers, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    texts = [" ".join(f"w{n * k % 11}" for k in range(1 + n % 6)) for n in range(100)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "texts.parquet", row_group_size=30)
    pieces = ["[PAD]", "[UNK]", "w", *(f"##{digit}" for digit in range(10))]
    tokenizer = Tokenizer(models.WordPiece({token: number for number, token in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = tokenizer.compile()
    expected = [encoding.ids for encoding in tokenizer.encode_batch(texts)]  # starts its threads before the fork

    def tokenize(records):
        return {"input_ids": [each.ids for each in tokenizer.encode_batch([record["text"] for record in records])]}

    pipe = sf.read_parquet(tmp_path).map_batches(tokenize, 16).batch_by_tokens(40, "input_ids").collate(pad=0)
    with sf.DataLoader2(pipe, num_workers=workers, timeout=30) as loader:
        rows = [(ids, mask) for batch in loader for ids, mask in zip(*batch.values(), strict=True)]
    assert [ids[mask].tolist() for ids, mask in rows] == expected
