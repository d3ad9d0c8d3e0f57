"""Folders, saved data sets and images."""

from pathlib import Path

import datasets
import pytest
from PIL import Image
from reading import IMAGES, TEXT, card, json_lines, labelled, load, own_folder, read, save, table, values, with_classes  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:Left out")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_keeps_its_own_classes_and_splits(streaming):
    names = ["zebra", "unused", "ant"]
    splits = {
        "train": with_classes([0, 2, -1], names),
        "dev": with_classes([0], names[::-1]),
        "test": with_classes([0], names),
    }
    datasets.DatasetDict(splits).save_to_disk("saved")
    for split, rows in splits.items():
        rows.to_parquet(save(f"files/data/{split}-00000-of-00001.parquet", ""))
        rows = with_classes([2], names) if split == "dev" else rows  # a repository's splits share their classes
        rows.to_parquet(save(f"hub/data/{split}-00000-of-00001.parquet", ""))
    # A copy of a Hub repository goes through `load_dataset`, as the Hub's own do.
    paths = "".join(f"  - {{split: {split}, path: 'data/{split}-*'}}\n" for split in splits)
    save("hub/README.md", f"---\nconfigs:\n- config_name: plain\n  data_files:\n{paths}---\n")
    for name, options in (("saved", {}), ("files", {}), ("hub", {"dataset_config_name": "plain"})):
        with pytest.warns(UserWarning, match="1 with nothing in 'label'"):
            train, held_out = load(name, streaming=streaming, **options)
        assert train.features["label"].names == names
        assert (sorted(values(train)), values(held_out)) == ([("row 0", "zebra"), ("row 1", "ant")], [("row 0", "ant")])
        assert values(load(name, streaming=streaming, validation_split="test", **options)[1]) == [("row 0", "zebra")]
        with pytest.raises(ValueError, match="no 'extra' split"):
            load(name, streaming=streaming, train_split="extra", **options)
    assert values(load("saved/train", validation_file="saved")[1]) == [("row 0", "ant")]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_table_in_a_repository_keeps_its_text_and_obeys_the_flags(streaming):
    rows = [("007", "01"), ("1.50", "NA"), ("NA", "1")]
    types = "features:\n  - {name: text, dtype: string}\n  - {name: label, dtype: string}\n"
    for folder, more in (("bare", ""), ("info", f"dataset_info:\n  {types}"), ("typed", f"  {types}")):
        save(f"{folder}/a.csv", table([("text", "label"), *rows]))
        card(folder, "a.csv", more)
        train, _ = load(folder, streaming=streaming, validation_file=f"{folder}/a.csv")
        assert sorted(values(train)) == rows
    card("flags", "a.csv")
    options = {"encoding": "cp1252", "delimiter": ";", "quoted_cells": False, "streaming": streaming}
    train, _ = load("flags", validation_file=save("flags/a.csv", 'text;label\n"é;a\nb;b\n'.encode("cp1252")), **options)
    assert sorted(values(train)) == [('"é', "a"), ("b", "b")]


def test_a_loading_script_never_runs():
    save("set/set.py", "open('ran', 'w')")
    card("set", labelled("set/a.csv", "ab").removeprefix("set/"))
    with pytest.raises(ValueError, match="scripts are no longer supported"):
        load("set")
    assert not Path("ran").exists()


def test_a_split_or_configuration_that_the_source_cannot_have_is_refused():
    with_classes([0, 1], ["a", "b"]).save_to_disk("saved")
    for name in ("saved", labelled("a.csv", "ab"), "*.csv"):
        with pytest.raises(ValueError, match="no 'extra' split, nor any other; leave out --train_split"):
            load(name, train_split="extra")
        with pytest.raises(ValueError, match="no configurations; leave out --dataset_config_name"):
            load(name, dataset_config_name="en")
    with pytest.raises(ValueError, match="no file or folder ''"):  # as an unset shell variable gives
        load("a.csv", validation_file="")


def test_validation_files_among_the_training_files_are_not_trained_on():
    for name in ("reviews", "reviews_test"):
        save(f"set/{name}.csv", f"text\n{name}\n{name}\n")
    save("set/~$reviews.csv", b"\xff")
    for name in ("set", "set/*.csv"):
        with pytest.warns(UserWarning, match="Left out 1 training file.*--validation_file"):
            train, held_out = map(values, load(name, TEXT, validation_file="./set/reviews_test.csv"))
        assert (train, held_out) == ([("reviews",)] * 2, [("reviews_test",)] * 2)
        with pytest.warns(UserWarning, match="reviews_test.csv is named like held-out data, but is trained on"):
            load(name, TEXT)
    for name in ("cat/1", "dog/1", "kept/cat/1"):
        picture(f"images/{name}.png")
    assert load("images", IMAGES, validation_file="images/kept")[0].features["label"].names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.csv", "a.csv.gz"], "the same rows in two forms"),
        (["train.csv", "train.tsv"], "the same rows in two forms"),
        (["a.txt", "a.txt.gz"], "the same rows in two forms"),
        (["a.csv", "b.txt"], "both plain text"),
    ],
)
def test_files_that_do_not_belong_together_are_refused_in_a_folder_and_a_pattern(names, message):
    for name in names:
        save(f"set/{name}", "text\na\nb\n")
    for name in ("set", "set/*"):
        with pytest.raises(ValueError, match=message):
            load(name, TEXT)


def test_a_folder_or_a_pattern_gives_all_its_files():
    for name in ("b.jsonl", "deep/a.jsonl", ".hidden.jsonl", ".ipynb_checkpoints/b.jsonl"):
        save(f"set/{name}", json_lines([{"text": name}]))
    save("set/README.md", "About")
    save("set/set.py", "raise SystemExit('code in a data set must not run')")
    with pytest.warns(UserWarning, match="Left out 1 file.*set.py"):
        assert read("set", TEXT) == read("set/**/*.jsonl", TEXT) == [("b.jsonl",), ("deep/a.jsonl",)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["data.txt", "test.txt"], "no 'train' split"),
        (["how-to-train.txt", "a.txt", "b.txt"], "most files in set name none"),
        (["a.csv", "notes.txt"], "both plain text"),
        (["a.docx"], "holds no files that end with"),
        ([], "Every node needs its own copy"),
    ],
)
def test_an_ambiguous_folder_is_refused(names, message):
    for name in names:
        save(f"set/{name}", "text\na\nb\n")
    with pytest.raises(ValueError, match=message):
        load("./set", TEXT)


def picture(name, image=None, **options):
    (image or Image.new("RGB", (4, 2), "red")).save(save(name, ""), **options)


def pixels(rows):
    assert all(image.mode == "RGB" for image, _ in rows)
    return sorted((label, image.size, image.getpixel((0, 0))) for image, label in rows)


@pytest.mark.parametrize("streaming", [False, True])
def test_images_of_every_mode_come_upright_and_in_rgb(streaming):
    turned = Image.Exif()
    turned[0x0112] = 6
    picture("set/grey/a.PNG", Image.new("L", (4, 2), 100))
    picture("set/grey/deep/b.tif", Image.new("I;16", (4, 2), 100 * 256))
    picture("set/train/a.gif")
    picture("set/white/a.png", Image.new("RGBA", (4, 2), (0, 0, 0, 0)), exif=turned)
    picture("set/white/b.JPG", Image.new("RGB", (4, 2), "white"), exif=turned)
    for stray in (".DS_Store", "grey/Thumbs.db", "grey/._a.PNG", "__MACOSX/grey/a.png", "grey/notes.txt"):
        save(f"set/{stray}", "not an image")
    picture("set/cover.png")
    with pytest.warns(UserWarning, match="1 not named as an image.*notes.txt.*1 outside the class folders"):
        rows = read("set", IMAGES, streaming=streaming)
    grey, red, white = ("grey", (4, 2), (100,) * 3), ("train", (4, 2), (255, 0, 0)), ("white", (2, 4), (255,) * 3)
    assert pixels(rows) == [grey, grey, red, white, white]


def test_image_folders_with_splits():
    for name in ("Train/cat/1", "Train/cat/2", "Train/e\u0301lan/1", "val/élan/1", "test/1"):
        picture(f"set/{name}.png")
    train, held_out = load("set", IMAGES)
    assert (list(train["label"]), list(held_out["label"])) == ([0, 0, 1], [1])
    assert list(load("set/Train", IMAGES, validation_file="set/val")[1]["label"]) == [1]
    for content in (b"", b"<html>", Path("set/test/1.png").read_bytes()[:45]):
        save("set/Train/cat/2.png", content)
        with pytest.raises(ValueError, match=r"cat/2\.png.* cannot be read"):
            load("set", IMAGES)
    for name in ("a/cat", "a/dog", "b/cat", "b/dog"):
        picture(f"levels/{name}/1.png")
    with pytest.raises(ValueError, match="either level may name the classes"):
        load("levels", IMAGES)
    assert len(load("levels", IMAGES, train_split="a", validation_split="b")[1]) == 2


def test_images_named_by_a_table_or_held_in_a_data_set():
    picture("set/in/a.png")
    picture("set/b.png", Image.new("LA", (4, 2), (9, 255)))
    save("set/metadata.csv", "file_name,label\nin\\a.png,007\nb.png,NA\n")
    expected = [("007", (4, 2), (255, 0, 0)), ("NA", (4, 2), (9, 9, 9))]
    assert pixels(read("set", IMAGES)) == expected
    rows, _ = load("set", IMAGES, validation_file="set")
    rows.save_to_disk("saved")
    assert pixels(read("saved", IMAGES)) == expected
    picture("set/b.png", Image.new("LA", (4, 2), (20, 255)))
    assert pixels(read("set", IMAGES))[1][2] == (20, 20, 20)
    with pytest.raises(ValueError, match=r"a\.csv, line 2: .*absent\.png"):
        read(save("set/a.csv", "image,label\nabsent.png,a\n"), IMAGES)
