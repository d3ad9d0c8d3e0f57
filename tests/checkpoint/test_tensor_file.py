"""Our writer gives the library's own files, a part at a time; and flushing bears with file systems that cannot."""

import errno
import os

import pytest
import safetensors.torch
import torch

from hf_detonation.checkpoint import files, tensor_file

pytestmark = pytest.mark.quick


def test_the_file_has_the_bytes_that_the_library_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "PART_BYTES", 24)
    tensors = {str(kind): torch.randint(2, (5, 7)).to(kind) for kind in tensor_file._TYPES}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3), "größe": torch.randn(9, 4)[2:5]}
    tensor_file.write_tensors(tensors, tmp_path / "ours")
    assert (tmp_path / "ours").read_bytes() == safetensors.torch.save(tensors)


def test_one_part_at_a_time_comes_to_the_host(tmp_path, monkeypatch):
    asked = []

    class Elsewhere(torch.Tensor):
        def cpu(self):
            asked.append(self.nbytes)
            return self.as_subclass(torch.Tensor).clone()

    monkeypatch.setattr(tensor_file, "PART_BYTES", 1000)
    tensor_file.write_tensors({"weight": torch.randn(30, 20).as_subclass(Elsewhere)}, tmp_path / "file")
    assert asked == [1000, 1000, 400]


def test_a_tensor_that_the_format_cannot_hold_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"phases is torch\.complex128"):
        tensor_file.write_tensors({"phases": torch.zeros(2, dtype=torch.complex128)}, tmp_path / "file")


@pytest.mark.parametrize(("number", "name"), [(errno.EINVAL, ""), (errno.EIO, ""), (errno.EINVAL, "file")])
def test_only_a_folder_may_go_unflushed_and_only_if_its_file_system_cannot(tmp_path, monkeypatch, number, name):
    def refuse(descriptor):
        raise OSError(number, os.strerror(number))

    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", refuse)
    if (number, name) == (errno.EINVAL, ""):
        files.flush(tmp_path)
    else:
        with pytest.raises(OSError, match=os.strerror(number)):
            files.flush(tmp_path / name)
