"""The numbers of classes."""

import pytest
from reading import TEXT, labelled, load, own_folder  # noqa: F401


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
