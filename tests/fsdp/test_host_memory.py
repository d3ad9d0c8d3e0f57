"""Neither a start from scratch nor a save gives every process a copy of the model. Needs Linux."""

import ctypes
import re
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from processes import rank, run
from training import assert_identical, language_model, weights

from hf_detonation import DetonationPlugin
from hf_detonation.data import ModelArguments, load_model

LARGE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16}
MODEL_BYTES = 4 * 16 * 10 * 512**2
MMAP_THRESHOLD = -3


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def start_and_save(folder):
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 1 << 16)  # or malloc would keep what was freed
    accelerator, source = Accelerator(fsdp_plugin=DetonationPlugin()), ModelArguments(config_name=str(folder))
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    torch.manual_seed(0)
    model = accelerator.prepare(load_model(transformers.AutoModelForCausalLM, source, for_sharding=True))
    starting, before, saving = memory("VmHWM") - before, memory("RssAnon"), []
    write = transformers.modeling_utils.safe_save_file

    def measure(*args, **kwargs):
        write(*args, **kwargs)
        saving.append(memory("RssAnon") - before)  # mapped files are left out: the system can take those back

    transformers.modeling_utils.safe_save_file = measure
    model.save_pretrained(folder / "saved")
    return starting, saving


def test_a_node_holds_one_copy_at_the_start_and_none_to_save(tmp_path):
    expected = language_model(**LARGE)
    expected.config.save_pretrained(tmp_path)
    starting, saving = zip(*run(start_and_save, tmp_path, per_node=4), strict=True)
    print(f"Model: {MODEL_BYTES} bytes. Rise at the start: {starting}. In a save: {saving}.")
    # A shard is a quarter, and a layer passes through.
    assert max(starting[1:]) < 0.6 * MODEL_BYTES and starting[0] < 1.4 * MODEL_BYTES
    assert saving[0][0] < 0.25 * MODEL_BYTES
    assert_identical([weights(expected), weights(type(expected).from_pretrained(tmp_path / "saved"))])
    assert not list((tmp_path / "saved").glob("_*"))


FAMILIES = {
    "gpt2": ("CausalLM", {"n_embd": 12, "n_layer": 2, "n_head": 2, "vocab_size": 31}),
    "t5": ("Seq2SeqLM", {"d_model": 12, "d_ff": 9, "d_kv": 6, "num_layers": 1, "num_heads": 2, "vocab_size": 31}),
    "bert": ("CausalLM", {"hidden_size": 12, "intermediate_size": 9, "num_hidden_layers": 1, "vocab_size": 31}),
    "vit": ("ImageClassification", {"hidden_size": 12, "intermediate_size": 9, "num_hidden_layers": 1}),
    "resnet": ("ImageClassification", {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}),
}


def new_model(folder, family, **options):
    torch.manual_seed(3)
    auto_class = getattr(transformers, f"AutoModelFor{FAMILIES[family][0]}")
    return load_model(auto_class, ModelArguments(config_name=str(folder / family)), **options)


def start_in_each_layout(folder):
    results = []
    for shard_size in (1, 2):
        plugin = DetonationPlugin(shard_size=shard_size)
        accelerator, link = Accelerator(fsdp_plugin=plugin), plugin._topology.link
        models = {family: new_model(folder, family, for_sharding=True) for family in FAMILIES}
        assert all(p.is_meta == (rank() > 0) for model in models.values() for p in model.parameters())
        results.append({family: weights(accelerator.prepare(model)) for family, model in models.items()})
        assert link.bytes_sent < sum(p.nbytes for p in models["vit"].parameters()) / 4  # checksums alone
    return results


def test_the_first_weights_do_not_depend_on_the_layout_and_do_not_cross_the_link(tmp_path):
    for family, (_, sizes) in FAMILIES.items():
        transformers.AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path / family)
    results = [each for own in run(start_in_each_layout, tmp_path, per_node=2) for each in own]
    for family in FAMILIES:
        assert_identical([weights(new_model(tmp_path, family)), *(each[family] for each in results)])
