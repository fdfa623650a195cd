import signal

import pytest
import torch
from lightning import Trainer
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from baton import api
from baton.errors import InputError
from baton.inference.pretrained import open_pretrained
from tests.models.tiny import greedy, save_tiny


@pytest.fixture
def trainer(tmp_path):
    return Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)


def test_load_and_generate(tmp_path):
    reference = save_tiny(tmp_path)
    [result] = api.generate(api.load(tmp_path), "Once", max_tokens=10, temperature=0)
    assert (result.prompt, result.tokens) == ("Once", greedy(reference, list(b"Once"), 10))


def test_sampling_in_a_job_ignores_its_checkpoint_links_and_signals(tmp_path, monkeypatch):
    """There Lightning would load any `hpc_ckpt_` of the working directory, and take over TERM."""
    save_tiny(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("no checkpoint")
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    before, during = signal.getsignal(signal.SIGTERM), set()

    def note_handler(*_):
        during.add(signal.getsignal(signal.SIGTERM))

    api.generate(api.load("model"), "Once", max_tokens=1, on_text=note_handler)
    assert during == {before}


def test_predict_with_ones_own_trainer(trained_run, trainer):
    module = api.GPTModule.load_from_checkpoint(trained_run / "checkpoints/latest")
    prompts = ["def ", "import os"]
    expected = api.generate(api.load(trained_run), prompts)
    assert trainer.predict(module, DataLoader(prompts, batch_size=2)) == [expected]
    requests = DataLoader([api.Request(prompts, max_tokens=3)], batch_size=None)
    [short] = trainer.predict(module, requests)
    assert [result.tokens for result in short] == [result.tokens[:3] for result in expected]


def test_validate_with_ones_own_trainer_gives_the_runs_loss(trained_run, trainer):
    data = api.load_datamodule(trained_run)
    assert "python_stdlib" in str(data)
    [metrics] = trainer.validate(api.load(trained_run), datamodule=data, verbose=False)
    recorded = open_pretrained(trained_run).checkpoint.progress().val_loss
    assert metrics["val/loss"] == pytest.approx(recorded, abs=1e-5)


def test_validate_a_hugging_face_model_on_files(tmp_path, trainer):
    save_tiny(tmp_path / "model")
    with pytest.raises(InputError, match="no data"):
        api.load_datamodule(tmp_path / "model")
    paths = {key: str(tmp_path / f"{key}.txt") for key in ("path", "val_path")}
    for key in paths:
        (tmp_path / f"{key}.txt").write_text(f"Some words for {key}.\n" * 200)
    data = api.load_datamodule(tmp_path / "model", source="files", **paths)
    [metrics] = trainer.validate(api.load(tmp_path / "model"), datamodule=data, verbose=False)
    assert 4 < metrics["val/loss"] < 9  # near ln(257): the weights are random


def test_ctrl_c_ends_a_call_and_not_the_process(trained_run):
    def interrupt(index, text):
        raise KeyboardInterrupt

    module, handler = api.load(trained_run), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        api.generate(module, "a", on_text=interrupt)
    assert signal.getsignal(signal.SIGINT) is handler
    assert torch.is_grad_enabled()
    assert len(api.generate(module, "a", max_tokens=2, temperature=0)[0].tokens) == 2


def test_a_loaded_model_trains_on_under_batons_trainer_in_a_script(trained_run, workdir):
    def fit(run, steps):
        module, data = api.load(trained_run).train(), api.load_datamodule(trained_run)
        api.Trainer(default_root_dir=run, max_steps=steps, seed=0).fit(module, data)
        data.close()
        return module.state_dict()

    fit("run", 2)
    torch.testing.assert_close(fit("run", 4), fit("whole", 4), rtol=0, atol=0)


def test_the_loss_is_a_mean_although_a_hook_shortens_the_batch(trained_run, workdir):
    class Shorten(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch.tokens = batch.tokens[:, :9]
            self.mean = module(batch.inputs, batch.targets).item() / batch.targets.numel()

        def on_train_batch_end(self, trainer, module, outputs, *more):
            self.loss = outputs["loss"].item()

    hook, data = Shorten(), api.load_datamodule(trained_run)
    trainer = api.Trainer(default_root_dir="run", max_steps=1, seed=0, callbacks=hook)
    trainer.fit(api.load(trained_run).train(), data)
    data.close()
    assert hook.loss == pytest.approx(hook.mean)
