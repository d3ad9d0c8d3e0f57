"""Each kind of compression, and Arrow, gives the rows of the plain file, wherever a file can be named."""

import bz2
import gzip
import io
import lzma

import pyarrow
import pytest
import zstandard
from pyarrow import ipc, parquet
from reading import TEXT, card, json_lines, labelled, load, own_folder, read, save, table, values, with_classes  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:Skipped")

PACK = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}
NEWER = ["zst", "bz2", "xz"]
ROWS = [(f"Déjà vu {index}", "ab"[index % 2]) for index in range(6)]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
TABLE = pyarrow.Table.from_pylist(RECORDS)
JSON = json_lines(RECORDS).encode()


def written(new_writer, rows=TABLE):
    with new_writer(file := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows, 4)
    return file.getvalue()


FILES = {
    "a.jsonl": JSON,
    "a.csv": table([("text", "label"), *ROWS]).encode(),
    "a.parquet": written(parquet.ParquetWriter),
    "stream.arrow": written(ipc.new_stream),
    "file.arrow": written(ipc.new_file),
}


@pytest.mark.parametrize("ending", PACK)
def test_every_format_is_read_through_all_frames_of_its_compression(ending):
    pack = PACK[ending]
    for name, content in FILES.items():
        assert read(save(f"{name}.{ending.upper()}", pack(content[:33]) + pack(content[33:]))) == ROWS
    assert read(save(f"a.txt.{ending}", pack(b"one\ntwo\n")), TEXT) == [("one",), ("two",)]


@pytest.mark.parametrize("ending", NEWER)
def test_a_cut_or_misnamed_archive_is_refused(ending):
    for content in (PACK[ending](JSON)[:-5], JSON):
        with pytest.raises(ValueError, match=f"a.jsonl.{ending} cannot be read: .*copy it again"):
            read(save(f"a.jsonl.{ending}", content))


def test_what_only_looks_compressed_is_read_as_it_is():
    assert read(save("a.parquet.zstd", FILES["a.parquet"])) == ROWS
    assert read(save("a.txt", "BZh9 is how bzip2 starts"), TEXT) == [("BZh9 is how bzip2 starts",)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", [*(f"a.jsonl.{ending}" for ending in NEWER), "stream.arrow", "file.arrow"])
def test_folders_patterns_and_repositories_take_them(name, streaming):
    pack = PACK.get(name.rpartition(".")[2])
    for split in ("train", "dev"):
        for folder in ("set", "hub"):
            save(f"{folder}/{split}-{name}", pack(JSON[:33]) + pack(JSON[33:]) if pack else FILES[name])
    card("hub", f"[{{split: train, path: train-{name}}}, {{split: dev, path: dev-{name}}}]")
    for source, options in (("set", {}), ("hub", {}), ("set/train*", {"validation_file": "set/dev*"})):
        train, held_out = map(values, load(source, streaming=streaming, **options))
        assert sorted(train) == held_out == ROWS


def test_a_cut_archive_in_a_repository_is_refused():
    save("hub/a.jsonl.zst", (zstandard.compress(JSON) * 2)[:-5])
    card("hub", "a.jsonl.zst")
    with pytest.raises(ValueError, match="hub cannot be loaded: Compressed file ended"):
        load("hub")


@pytest.mark.parametrize("other", ["a.csv.zst", "cache.arrow", "test.arrow", "notes.txt.xz", "test.csv.bz2"])
def test_an_archive_or_arrow_file_that_clashes_with_a_folders_data_is_left_out(other):
    labelled("set/a.csv", "ab")
    save(f"set/{other}", "not read")
    with pytest.warns(UserWarning, match=f"Left out 1 file.*{other}"):
        assert sum(map(len, load("set"))) == 2


@pytest.mark.parametrize("new_writer", [ipc.new_stream, ipc.new_file])
def test_arrow_keeps_its_classes_and_names_its_faults(new_writer):
    content = written(new_writer, with_classes([1, -1, 0] * 100, ["zebra", "ant"]).data.table)
    train, _ = load(save("a.arrow", content), validation_file="a.arrow")
    assert train.features["label"].names == ["zebra", "ant"] and list(train["label"]) == [1, 0] * 100
    for broken in (content[:-30], JSON):
        with pytest.raises(ValueError, match=r"b\.arrow cannot be read.*whole"):
            read(save("b.arrow", broken))
