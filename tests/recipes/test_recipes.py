"""Every recipe, with a shipped YAML file and a tiny model, on 2 nodes x 2 shards."""

import math
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from processes import attempt, rank, run
from recipe_samples import ANSWERS, CHATML, cook, questions, results_in, save_model, tokenizer, write, write_metric
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from tokenizers.processors import TemplateProcessing
from training import ENGLISH, assert_identical, assert_trained, weights
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    NllbTokenizer,
    ResNetConfig,
    pipeline,
    set_seed,
)

from hf_detonation.data import ImageModelArguments, ModelArguments, load_model

pytestmark = pytest.mark.usefixtures("reused_workers")


def train_and_resume(folder, config, flags, steps, resume):
    flags = [*flags, "--max_steps", steps, "--warmup_steps", 1, "--save_on_each_node"]
    own = folder / f"node{rank() // 2}"
    saving = ["--save_steps", steps - 2] * resume
    cook(config, *flags, *saving, "--output_dir", own, cache=folder / "cache")
    if resume:
        if rank() % 2 == 0:  # as if the run had died there
            shutil.copytree(own / f"checkpoint-{steps - 2}", f"{own}-resumed/checkpoint-{steps - 2}")
        torch.distributed.barrier()
        # A run that started anew would end elsewhere: on a resume, the saved rate holds.
        flags += ["--learning_rate", 1e-6]
        resumed = ["--resume_from_checkpoint", "true", "--output_dir", f"{own}-resumed"]
        cook(config, *flags, *resumed, cache=folder / "cache")


def train(folder, config, *flags, steps, resume=True):
    """The results and each node's output, once that is known to be plain, and the same after a resume."""
    run(train_and_resume, folder, config, flags, steps, resume, nodes=2, per_node=2)
    outputs = [folder / "node0", folder / "node1"]
    results = results_in(outputs[0])
    assert results["bytes_sent"] > 0
    for path in filter(lambda path: path.is_file(), outputs[0].iterdir()):
        assert b"hf_detonation" not in path.read_bytes() and b'"FSDP' not in path.read_bytes(), path
    others = [outputs[1], *[folder / "node1-resumed"] * resume]
    assert_identical([load_file(next(each.glob("*.safetensors"))) for each in (outputs[0], *others)])
    figures = [name for name in results if name.endswith("_before") or f"{name}_before" in results]
    for other in others:
        assert [results_in(other)[name] for name in figures] == [results[name] for name in figures]
    return results, outputs


def assert_moved(auto_class, source, outputs, **options):
    set_seed(42)
    initial = weights(load_model(auto_class, source, **options))
    assert_trained(initial, [weights(auto_class.from_pretrained(output)) for output in outputs])


@pytest.mark.quick
@pytest.mark.parametrize("streaming", [False, True])
def test_causal_lm(tmp_path, streaming):
    base = str(save_model(tmp_path / "base", AutoModelForCausalLM, "olmo2", tokenizer()))
    data = write(tmp_path / "manual.txt", ENGLISH[:20_000])
    flags = ["--config_name", f"{base}/config.json", "--tokenizer_name", base, "--train_file", data, "--block_size", 32]
    flags += ["--learning_rate", 1e-2, "--streaming", streaming, "--metric", write_metric(tmp_path, texts=False)]
    results, outputs = train(tmp_path, "causal_lm/pretrain_small_olmo2", *flags, steps=10, resume=streaming)
    assert results["eval_perplexity"] < 0.7 * results["eval_perplexity_before"]
    assert results["eval_matches"] == results["eval_accuracy"] > results["eval_matches_before"]
    assert_moved(AutoModelForCausalLM, ModelArguments(config_name=base), outputs)
    assert pipeline("text-generation", outputs[1])("The", max_new_tokens=2)[0]["generated_text"].startswith("The")


def perplexity_of_answers(folder, pairs):
    """In one process, row by row, with no padding."""
    model, its_tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for question, answer in pairs:
        prompt = its_tokenizer(f"<start>user\n{question}<end>\n<start>assistant\n").input_ids
        wanted = its_tokenizer(f"{answer}<end>").input_ids
        logits = model(torch.tensor([prompt + wanted])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="sum").item()
        count += len(wanted)
    return math.exp(total / count)


@pytest.mark.parametrize("lora", [False, True])
def test_instruction_tuning(tmp_path, lora):
    family, changes = ("llama", {"initializer_range": 0.2}) if lora else ("gpt2", {})
    base = save_model(tmp_path / "base", AutoModelForCausalLM, family, tokenizer(), **changes)
    pairs = questions()
    rows = [{"prompt": question, "completion": answer} for question, answer in pairs]
    if lora:
        rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]
    flags = ["--model_name_or_path", base, "--chat_template", write(tmp_path / "chat.jinja", CHATML)]
    flags += ["--train_file", write(tmp_path / "train.jsonl", rows[7:]), "--learning_rate", 1e-2]
    flags += ["--validation_file", write(tmp_path / "held.jsonl", rows[:7]), "--per_device_eval_batch_size", 1]
    config = f"instruction_tuning/smollm2_{'lora' if lora else 'full'}"
    results, outputs = train(tmp_path, config, *flags, "--streaming", not lora, steps=8, resume=lora)
    assert results["eval_perplexity"] < 0.5 * results["eval_perplexity_before"]
    # fp32 sums in another order. A row counted twice, as 7 on 4 ranks invite, would move it by percents.
    assert results["eval_perplexity"] == pytest.approx(perplexity_of_answers(outputs[1], pairs[:7]), rel=1e-4)
    assert AutoTokenizer.from_pretrained(outputs[1]).chat_template == CHATML
    if lora:
        adapter = load_file(outputs[0] / "adapter_model.safetensors")
        assert len(adapter) == 14 and all(weight.any() for weight in adapter.values())  # each B starts at zero
    else:
        assert_moved(AutoModelForCausalLM, ModelArguments(str(base)), outputs)


def test_translation(tmp_path):
    closing = tokenizer(pad_token="<pad>")
    closing.backend_tokenizer.post_processor = TemplateProcessing("$A <end>", special_tokens=[("<end>", 0)])
    base = save_model(tmp_path / "base", AutoModelForSeq2SeqLM, "t5", closing, dropout_rate=0.0)
    rows = [{"translation": {"en": question, "fr": answer}} for question, answer in questions()]
    flags = ["--model_name_or_path", base, "--train_file", write(tmp_path / "train.jsonl", rows[7:]), "--bf16", False]
    flags += ["--validation_file", write(tmp_path / "held.jsonl", rows[:7]), "--max_target_length", 20]
    flags += ["--learning_rate", 2e-2, "--per_device_train_batch_size", 4]
    flags += ["--method", "dense", "--metric", write_metric(tmp_path, texts=True)]
    results, outputs = train(tmp_path, "seq2seq/paper_t5_opus_books", *flags, steps=30)
    assert results["eval_bleu"] > results["eval_bleu_before"] + 30
    assert results["eval_rougeL"] > results["eval_rougeL_before"] + 30
    assert results["eval_rows"] == 7 and results["saving_over_dense"] == pytest.approx(1, abs=0.05)
    assert_moved(AutoModelForSeq2SeqLM, ModelArguments(str(base)), outputs)
    model, loaded = AutoModelForSeq2SeqLM.from_pretrained(outputs[1]), AutoTokenizer.from_pretrained(outputs[1])
    generated = model.generate(**loaded([q for q, _ in questions(7)], padding=True, return_tensors="pt"), max_length=20)
    texts = loaded.batch_decode(generated, skip_special_tokens=True)
    assert results["eval_matches"] == np.mean(
        [text.strip() == a for text, (_, a) in zip(texts, questions(7), strict=True)]
    )


def test_translation_with_language_codes(tmp_path):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    coded = NllbTokenizer(vocab={letter: number for number, letter in enumerate(letters)})
    base = save_model(tmp_path / "base", AutoModelForSeq2SeqLM, "m2m_100", coded, eos_token_id=2)
    data = write(tmp_path / "train.jsonl", [{"de": question, "en": answer} for question, answer in questions(60)])
    flags = ["--model_name_or_path", base, "--train_file", data, "--max_target_length", 8, "--learning_rate", 1e-2]
    flags += ["--source_lang", "deu_Latn", "--target_lang", "fra_Latn"]
    results, outputs = train(tmp_path, "seq2seq/translate_t5_small", *flags, steps=4, resume=False)
    assert results["eval_loss"] < results["eval_loss_before"] - 0.1
    generated = AutoModelForSeq2SeqLM.from_pretrained(outputs[1]).generate(torch.tensor([[5, 2]]), max_length=3)
    assert coded.convert_ids_to_tokens(generated[0])[1] == "fra_Latn"


@pytest.mark.parametrize("pairs", [False, True])
def test_text_classification(tmp_path, pairs):
    """The pairs go to a decoder that has no padding token, and whose head has these classes in another order."""
    family, its_tokenizer = ("gpt2", tokenizer()) if pairs else ("distilbert", tokenizer(pad_token="<pad>"))
    known = {"id2label": {0: "if", 1: "for"}} if pairs else {"num_labels": 5}
    base = save_model(tmp_path / "base", AutoModelForSequenceClassification, family, its_tokenizer, **known)
    rows = [{"text": text, "label": text.split()[0]} for text, _ in questions()]
    if pairs:
        rows = [
            {"text": row["text"].split(maxsplit=2)[2], "second": row["label"], "label": row["label"]} for row in rows
        ]
    flags = ["--model_name_or_path", base, "--train_file", write(tmp_path / "train.jsonl", rows[23:])]
    flags += ["--validation_file", write(tmp_path / "held.jsonl", rows[:23]), "--learning_rate", 5e-3]
    flags += ["--text_pair_column", "second"] * pairs + ["--metric", write_metric(tmp_path, texts=pairs)]
    flags += ["--metric_options", '{"scale": 100}']
    results, outputs = train(tmp_path, "text_classification/finetune_distilbert", *flags, steps=12, resume=not pairs)
    assert results["eval_accuracy_before"] < 0.8 and results["eval_accuracy"] == 1
    assert (results["eval_matches"], results["eval_rows"]) == (100, 23)
    assert_moved(AutoModelForSequenceClassification, ModelArguments(str(base)), outputs, labels=sorted(ANSWERS))
    classify = pipeline("text-classification", outputs[1])
    texts = [f"{row['text']}<end>{row['second']}" if pairs else row["text"] for row in rows[:23]]
    assert [found["label"] for found in classify(texts, batch_size=23)] == [row["label"] for row in rows[:23]]
    assert classify.model.config.id2label[0] == ("if" if pairs else "for")


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_image_classification(tmp_path, family):
    digits, names = load_digits(n_class=3), ["zero", "one", "two"]
    for index, (image, label) in enumerate(zip(digits.images[:210], digits.target, strict=False)):
        folder = tmp_path / "digits" / ("train" if index < 180 else "validation") / names[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).resize((28, 28)).save(folder / f"{index}.png")
    base, flags = tmp_path / "base", ["--dataset_name", tmp_path / "digits", "--per_device_train_batch_size", 8]
    if family == "vit":
        sizes = '"patch_size": 14, "hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 1'
        base = write(tmp_path / "vit.json", f'{{"model_type": "vit", "image_size": 28, {sizes}}}')
        flags += ["--random_shift", 1, "--learning_rate", 3e-3]
    else:
        ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic").save_pretrained(base)
        flags += ["--streaming", "--random_flip", "--learning_rate", 1e-2]
    flags += ["--config_name", base, "--image_processor_name", "recipes/image_classification/small_vit"]
    results, outputs = train(tmp_path, "image_classification/pretrain_small_vit", *flags, steps=20)
    assert results["eval_accuracy"] > results["eval_accuracy_before"] + 0.3
    assert_moved(AutoModelForImageClassification, ImageModelArguments(config_name=str(base)), outputs, labels=names)
    paths, classify = sorted(tmp_path.glob("digits/validation/*/*")), pipeline("image-classification", outputs[1])
    assert results["eval_accuracy"] == np.mean([classify(str(path))[0]["label"] == path.parent.name for path in paths])


def make_mistakes(cache, mistakes):
    return [attempt(cook, config, *flags, cache=cache, run_name="__main__") for config, flags, _ in mistakes]


def test_a_mistake_ends_in_a_message_before_any_training(tmp_path):
    base = save_model(tmp_path / "base", AutoModelForCausalLM, "gpt2", tokenizer(chat_template=CHATML), n_positions=64)
    t5 = save_model(tmp_path / "t5", AutoModelForSeq2SeqLM, "t5", tokenizer(pad_token="<pad>"))
    remote = save_model(tmp_path / "remote", AutoModelForCausalLM, "gpt2", tokenizer())
    write(remote / "config.json", '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    write(remote / "mine.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    rows = [{"prompt": q, "completion": a, "text": q, "summary": a, "label": a} for q, a in questions()]
    data = ["--train_file", write(tmp_path / "rows.jsonl", rows), "--output_dir", tmp_path / "out"]
    causal, chat = "causal_lm/finetune_distilgpt2", "instruction_tuning/smollm2_lora"
    summarise, classify = "seq2seq/summarise_t5_small", "text_classification/finetune_distilbert"
    mistakes = [
        (causal, [base, "--lerning_rate", 1], "did you mean 'learning_rate'"),
        (causal, [base, "--topk", "many"], "--topk: invalid int value: 'many'"),
        (causal, [base, "--streaming"], "give --max_steps"),
        (causal, [t5], "train it with the seq2seq recipe"),
        (causal, [base], "block_size=128 is more than the model's 64 positions"),
        (causal, [base, "--metric", tmp_path / "absent.py"], "absent.py' cannot be loaded"),
        (causal, [tmp_path / "absent"], "absent cannot be loaded.*--model_name_or_path"),
        (causal, [remote], "pass --trust_remote_code"),
        (chat, [base, "--max_length", 8], "Cut to max_length=8, none of the training rows has a label"),
        (chat, [base, "--lora_r", 0, "--lora_alpha", 4], "lora_r=0 makes no adapter"),
        (summarise, [base, "--max_source_length", 8, "--max_target_length", 8], "AutoModelForSeq2SeqLM"),
        (summarise, [t5, "--target_lang", "fr"], "has no language codes"),
        (summarise, [t5, "--metric", write_metric(tmp_path, texts=False)], "does not compare texts"),
        (classify, [base, "--label_column", "class"], "no column 'class'; set --label_column"),
    ]
    mistakes = [(config, [*data, "--model_name_or_path", *flags], words) for config, flags, words in mistakes]
    for failures in run(make_mistakes, tmp_path / "cache", mistakes, nodes=2):
        for failure, (*_, words) in zip(failures, mistakes, strict=True):
            assert failure.kind == "SystemExit" and re.search(words, failure.message, re.DOTALL), failure.trace
    assert not (tmp_path / "ran").exists()
