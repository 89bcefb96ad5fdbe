"""Runs that train on a GPU, and errors and libraries that are specific to CUDA."""

import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from run_helpers import configure_model
from torch.testing import assert_close

from recbole_h2o import experiment
from recbole_h2o.errors import is_out_of_memory_error
from recbole_h2o.ops import sparse
from recbole_h2o.training.checkpoints import read_checkpoint


def test_a_run_that_trained_on_a_gpu_opens_on_the_cpu(gpu):
    result = experiment.run(configure_model("CoHet4Rec", epochs=2, use_gpu=True))
    assert result.device == str(gpu) and result.test_result["ndcg@10"] > 0
    model, _, _ = experiment.open_run(Path(result.run_dir))
    assert all(weights.is_cpu for weights in model.parameters())


def test_opening_a_run_makes_no_cuda_call(monkeypatch):
    with monkeypatch.context() as patch_context:
        patch_context.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        run_directory = Path(experiment.run(configure_model("BPR", epochs=1, use_gpu=True)).run_dir)
    for name in ("is_available", "device_count", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("CUDA was asked"))
    model, _, _ = experiment.open_run(run_directory)
    assert model.device == torch.device("cpu")


def test_a_cuda_error_is_not_reported_as_a_corrupt_checkpoint(monkeypatch):
    def load(*args, **options):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.save({}, "best.pth")
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        read_checkpoint(Path("best.pth"), torch.device("cuda"))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_cuda_out_of_memory_messages_are_recognised(message, expected):
    assert is_out_of_memory_error(RuntimeError(message)) == expected
    assert not is_out_of_memory_error(KeyError(message))


@pytest.mark.parametrize("has_cuda", [False, True])
def test_the_softmax_uses_torch_scatter_only_where_it_works(has_cuda, gpu):
    library, calls = ModuleType("torch_scatter"), []

    def scatter(values, segments, dim_size, reduce):
        if not (values.is_cpu or has_cuda):
            raise RuntimeError("Not compiled with CUDA support")
        calls.append((values.is_cpu, len(values)))
        reduction = {"max": "amax", "sum": "sum"}[reduce]
        return values.new_zeros(dim_size).scatter_reduce(0, segments, values, reduction, include_self=False)

    library.scatter = scatter
    logits, segments = torch.arange(6.0), torch.arange(6) // 3
    for device in (gpu, "cpu"):
        with patch.object(sparse, "load_torch_scatter", lambda: library):
            weights = sparse.segment_softmax(logits.to(device), segments.to(device), 2)
        assert_close(weights.cpu(), logits.view(2, 3).softmax(dim=1).flatten())
    assert (True, 6) in calls and ((False, 6) in calls) == has_cuda


def test_the_softmax_ignores_a_torch_scatter_built_for_another_torch(tmp_path, monkeypatch, caplog):
    Path("torch_scatter.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_scatter", raising=False)
    monkeypatch.setattr(sparse, "load_torch_scatter", sparse.load_torch_scatter.__wrapped__)
    assert sparse.segment_softmax(torch.zeros(2), torch.tensor([0, 0]), 1).tolist() == [0.5, 0.5]
    assert "undefined symbol" in caplog.text
