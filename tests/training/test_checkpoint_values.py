"""The names in checkpoints: one that is independent of the layout, and those of earlier formats."""

import pickletools
import sys
from pathlib import Path
from types import ModuleType
from zipfile import ZipFile

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from recbole.config import Config
from run_helpers import run_model

from recbole_h2o.training.checkpoint_values import to_checkpoint_value


def test_a_checkpoint_names_only_the_root_of_the_package():
    path = Path(run_model("Pop").run_dir, "best.pth")
    operations = pickletools.genops(ZipFile(path).read("archive/data.pkl"))
    names = {argument for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    assert {name for name in names if "recbole" in name} == {"recbole_h2o restore_checkpoint_value"}
    assert isinstance(torch.load(path, weights_only=False)["config"], Config)


def test_arrays_and_sparse_matrices_load_with_weights_only():
    torch.save(to_checkpoint_value([np.arange(3), sp.coo_matrix(np.eye(2))]), "values.pth")
    array, matrix = torch.load("values.pth", weights_only=True)
    assert array.tolist() == [0, 1, 2]
    assert type(matrix) is sp.coo_matrix and matrix.toarray().tolist() == [[1, 0], [0, 1]]


class LegacyValue:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_arrays_and_sparse_matrices_of_format_version_2_load():
    module = ModuleType("recbole_h2o.compat.checkpoints")
    exec("def restore_array(): ...\ndef restore_sparse(): ...", vars(module))
    csr_arrays = [LegacyValue(module.restore_array, torch.tensor(values)) for values in ([5], [1], [0, 1])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(LegacyValue(module.restore_sparse, "csr_matrix", (1, 2), *csr_arrays), "values.pth")
    assert torch.load("values.pth", weights_only=True).toarray().tolist() == [[0, 5]]
