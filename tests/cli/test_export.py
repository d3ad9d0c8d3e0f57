"""`hf-detonation export` gives, from one node's disk, what `save_model` gives."""

import shutil

import peft
import pytest
import torch
import transformers
from families import build, trainer_for
from processes import run
from resuming import disk, flip_a_bit
from safetensors.torch import load_file
from training import assert_identical, language_model, rows

from hf_detonation import DetonationTrainer
from hf_detonation.cli import main

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=1, target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=8, task_type="CAUSAL_LM"),
}
MODELS = ["gpt2", "mixtral", "t5", "resnet", "clip", "bert", *ADAPTERS]


def train_models(root):
    for name in MODELS:
        model, data = (
            (peft.get_peft_model(language_model(), ADAPTERS[name]()), rows(48)) if name in ADAPTERS else build(name)
        )
        trainer = trainer_for(DetonationTrainer, model, data, disk(root / name))
        trainer.args.max_steps, trainer.args.save_strategy, trainer.args.save_steps = 2, "steps", 1
        trainer.train()
        trainer.save_model(root / name / "saved")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    run(train_models, root, nodes=2, per_node=2)
    return root


def export(*paths):
    main(["export", *map(str, paths)])


@pytest.mark.parametrize("name", MODELS)
def test_the_export_is_the_saved_model(root, tmp_path, name):
    export(disk(root / name, 1), tmp_path)
    (saved,) = (root / name / "saved").glob("*.safetensors")
    assert_identical([load_file(saved), load_file(tmp_path / saved.name)])
    if name in ADAPTERS:
        assert peft.PeftModel.from_pretrained(language_model(), tmp_path).peft_type == ADAPTERS[name]().peft_type
    else:
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        loaded, report = getattr(transformers, *config.architectures).from_pretrained(
            tmp_path, output_loading_info=True
        )
        assert not any(report.values()) and loaded.dtype == torch.float32
        assert loaded.num_parameters() == build(name)[0].num_parameters()  # tied weights are still tied


def test_damage_and_wrong_paths_are_named_and_nothing_is_overwritten(root, tmp_path, capsys):
    own = shutil.copytree(disk(root / "gpt2", 1), tmp_path / "own")
    flip_a_bit(next(own.glob("checkpoint-2/*.safetensors")))
    with pytest.warns(UserWarning, match="Passed over.*checksum"):
        export(own, tmp_path / "first")
    assert "checkpoint-1" in capsys.readouterr().out
    for source, target, words in [
        (own / "checkpoint-2", "new", "another node's copy"),
        (own / "checkpoint-3", "new", "does not exist"),
        (root / "gpt2/saved", "new", "is no checkpoint"),
        (own / "checkpoint-1", "first", "holds weights already"),
    ]:
        with pytest.raises(SystemExit):
            export(source, tmp_path / target)
        assert words in capsys.readouterr().err and not (tmp_path / "new").exists()
