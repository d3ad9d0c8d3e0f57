"""The numbers of classes, and the labels that stand for none."""

import re
import shlex

import pytest
from reading import LABELLED, TEXT, json_lines, labelled, load, own_folder, read, save, values  # noqa: F401

from hf_detonation.data import DataArguments, load_rows, parse_arguments

pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:.*stand for a missing label")


def test_class_numbers_follow_from_the_names_alone():
    names = ["-1", "2", "007", "10", "NA", "class2", "class10"]
    for labels in (names[::-1], [f" {name} " for name in names[3:] + names[:3]]):
        train, held_out = load(labelled("a.csv", labels))
        assert train.features["label"].names == held_out.features["label"].names == names
    with pytest.warns(UserWarning, match=r"'yes' \(a.csv, line 2\) and 'Yes' \(a.csv, line 4\) are taken as two"):
        load(labelled("a.csv", ["yes", "no", "Yes"]))
    with pytest.raises(ValueError, match=r"b\.csv, line 3: the training data has no class 'c'"):
        load(labelled("a.csv", "ab"), validation_file=labelled("b.csv", "ac"))
    with pytest.warns(UserWarning, match=r"a.csv, line 3: the label '3.8' looks like a score"):
        load(labelled("a.csv", ["5.0", "3.8", "0.25"]))
    with pytest.raises(ValueError, match="only the class 'a'"):
        load(labelled("a.csv", "aaa"))
    with pytest.raises(ValueError, match="too few to hold some out"):
        load(labelled("a.csv", "a"), TEXT)


def classes(name, **options):
    return " ".join(load(name, **options)[0].features["label"].names)


@pytest.mark.parametrize("streaming", [False, True])
def test_missing_labels_are_counted_and_dropped(streaming):
    labels = [0, -1, 1, 2, -1.0, "NA"]
    save("a.jsonl", json_lines({"text": f"row {index}", "label": label} for index, label in enumerate(labels)))
    labelled("a.csv", [0, "nan", 1, 2, "nan", "NA"])
    for name, first in (("a.jsonl", "-1"), ("a.csv", "nan")):
        with pytest.warns(UserWarning, match=f"Skipped 3 row.*2 whose label '{first}' .*line.*; 1 whose label 'NA'"):
            assert sorted(read(name, streaming=streaming)) == [("row 0", "0"), ("row 2", "1"), ("row 3", "2")]


@pytest.mark.parametrize(
    ("labels", "expected", "warning"),
    [
        ("0 0 0 1 1 1 -1", "0 1", "'-1' .* 1 row.* skipped.*pass --missing_labels none"),
        ("-1 0 1", "-1 0 1", "'-1' .* kept as a class.*pass --missing_labels -1"),
        ("-1 0 0 0 +1 +1 +1", "-1 0 +1", "kept as a class"),
        ("-2 -1 0 1 2", "-2 -1 0 1 2", "kept as a class"),
        ("1.0 2.0 -1.0 NaN #N/A", "1.0 2.0", "'-1.0' .* skipped"),
        ("TRUE FALSE NA", "FALSE TRUE", "'NA' .* skipped"),
        ("good bad -1", "bad good", "'-1' .* skipped"),
        ("EU NA SA", "EU NA SA", "'NA' .* kept as a class"),
        ("1 NA", "1 NA", "'NA' .* kept as a class"),
    ],
)
def test_the_other_labels_tell_what_is_missing_and_a_warning_says_so(labels, expected, warning):
    with pytest.warns(UserWarning, match=warning):
        assert classes(labelled("a.csv", labels.split())) == expected


@pytest.mark.filterwarnings("error::UserWarning")
def test_no_warning_comes_where_nothing_is_in_doubt():
    assert classes(labelled("a.csv", [-1, 1])) == "-1 1"
    assert classes(labelled("a.csv", [-1, 0, 1, 2, "NA"]), missing_labels=["none"]) == "-1 0 1 2 NA"


def test_each_way_out_changes_its_own_label_alone():
    with pytest.warns(UserWarning) as caught:
        assert classes(labelled("a.csv", [-1, 0, 1, "NA"])) == "-1 0 1"
    ways = re.findall(r"pass (--missing_labels .*)\.", "\n".join(str(each.message) for each in caught))
    given = [parse_arguments(DataArguments, argv=["--train_file=a.csv", *shlex.split(way)])[0] for way in ways]
    found = [load_rows(arguments, LABELLED)[0].features["label"].names for arguments in given]
    assert found == [["0", "1"], ["-1", "0", "1", "NA"]]


def test_a_validation_set_follows_the_classes_of_the_training_data():
    labelled("b.csv", [1, -1, "NA"])
    assert values(load(labelled("a.csv", [0, 1]), validation_file="b.csv")[1]) == [("row 0", "1")]
    assert values(load(labelled("a.csv", [-1, 1]), validation_file="b.csv")[1]) == [("row 0", "1"), ("row 1", "-1")]
