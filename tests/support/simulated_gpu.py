"""A device that computes on the CPU, rejects tensors from the host as CUDA does, and counts its traffic."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import scipy.sparse as sp
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from recbole_h2o.integration import config_hooks
from recbole_h2o.ops import sparse

# The only name besides "cpu" that every build of torch accepts.
DEVICE, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SYNCHRONISING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
RANDOM_TAG = torch.Tag.nondeterministic_seeded


def list_tensors(operands):
    """Return the tensors in nested lists and tuples. torch's pytree is several times slower."""
    if isinstance(operands, (list, tuple)):
        return [tensor for operand in operands for tensor in list_tensors(operand)]
    return [operands] if isinstance(operands, torch.Tensor) else []


def map_tensors(function, operands):
    if isinstance(operands, (list, tuple)):
        return type(operands)([map_tensors(function, operand) for operand in operands])
    if isinstance(operands, dict):
        return {name: map_tensors(function, operand) for name, operand in operands.items()}
    return function(operands) if isinstance(operands, torch.Tensor) else operands


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.host_tensor = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Traffic().__torch_dispatch__(function, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        """`torch.save` keeps the values."""
        return self.host_tensor.__reduce_ex__(protocol)


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """If True, the first operation imports torch._dynamo, which takes seconds in each process."""
        return False


class Traffic(EagerDispatchMode):
    """`waits` names each operation at which a host would synchronise. `copies` counts uploads.

    `operations` lists each operation on the device that is not a view, with its operands' shapes.
    """

    device = DEVICE

    def __init__(self, has_separate_rng=False):
        super().__init__()
        self.waits, self.copies, self.operations = [], 0, []
        self._has_separate_rng, self._rejects_waits = has_separate_rng, False

    def set_sync_debug_mode(self, mode):
        self._rejects_waits = mode == "error"

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = list_tensors([*args, *kwargs.values()])
        on_device = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
        assert len(on_device) == sum(tensor.is_meta for tensor in tensors), "torch.tensor(..., device=) waits"
        is_output_on_device = kwargs["device"] == DEVICE if kwargs.get("device") else bool(on_device)
        if not on_device and not is_output_on_device:
            return function(*args, **kwargs)
        self._record_traffic(function, args, kwargs, tensors, is_output_on_device)
        args, kwargs = map_tensors(lambda tensor: getattr(tensor, "host_tensor", tensor), (args, kwargs))
        kwargs = kwargs | ({"device": CPU} if "device" in kwargs else {})
        with (
            _use_separate_generator()
            if self._has_separate_rng and RANDOM_TAG in function.tags
            else nullcontext()
        ):
            result = function(*args, **kwargs)
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.operations.append((str(function), [tensor.shape for tensor in tensors]))
        if torch.Tag.inplace_view in function.tags:  # Such as the `squeeze_` in vector @ matrix.
            with no_dispatch():
                on_device[0].as_strided_(result.shape, result.stride(), result.storage_offset())
        inputs_by_id = {id(getattr(tensor, "host_tensor", tensor)): tensor for tensor in tensors}

        def wrap_result(values):
            return inputs_by_id[id(values)] if id(values) in inputs_by_id else OnDevice(values)

        return map_tensors(wrap_result, result) if is_output_on_device else result

    def _record_traffic(self, function, args, kwargs, tensors, is_output_on_device):
        operation, on_host = function.overloadpacket, [tensor for tensor in tensors if not tensor.is_meta]
        if operation is aten._to_copy:
            self.copies += len(on_host)
            waits = not is_output_on_device or (on_host and not kwargs.get("non_blocking"))
        elif operation is aten.copy_:
            self.copies += args[1].is_cpu
            waits = args[0].is_cpu or (args[1].is_cpu and not any(args[2:]))
        elif operation in INDEXING:
            values = [tensor for tensor in list_tensors(args[2:]) if tensor.dim()]
            assert all(tensor.is_meta for tensor in [args[0], *values]), f"{function} mixes devices"
            indices = [index for index in args[1] if index is not None]
            self.copies += sum(index.is_cpu for index in indices)
            waits = any(index.is_cpu or index.dtype == torch.bool for index in indices)
        else:
            assert not any(tensor.dim() for tensor in on_host), f"{function} mixes devices"
            waits = SYNCHRONISING_TAGS & set(function.tags) and kwargs.get("output_size") is None
        if waits:
            assert not self._rejects_waits, f"{function} waits"
            self.waits.append(str(function))


class HostRandomMode(EagerDispatchMode):
    """Gives any device, a real one too, the random numbers that the CPU would get."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if RANDOM_TAG not in function.tags:
            return function(*args, **kwargs)
        device = kwargs.get("device") or (args[0].device if torch.is_tensor(args[0]) else CPU)
        on_host = tree_map_only(torch.Tensor, lambda tensor: aten._to_copy(tensor, device=CPU), args)
        samples = function(*on_host, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        return (
            args[0].copy_(samples) if function._schema.is_mutable else aten._to_copy(samples, device=device)
        )


@contextmanager
def _use_separate_generator():
    """A GPU has a generator of its own, and does not advance the host's."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(torch.initial_seed() + 1)
        yield


def _simulate_cusparse(function_name, traffic):
    """Patch a CSR function to check its operands and run on the host, since OnDevice cannot be sparse."""
    function = getattr(sparse, function_name)

    def run_on_host(*operands):
        if all(tensor.is_cpu for tensor in operands):
            return function(*operands)
        assert all(tensor.is_meta for tensor in operands), f"{function_name} mixes devices"
        traffic.operations.append((function_name, [tensor.shape for tensor in operands]))
        starts, columns, left, right = host_operands = [tensor.host_tensor for tensor in operands]
        with no_dispatch():
            assert (starts.dtype, left.dtype) == (columns.dtype, right.dtype)
            assert all(tensor.is_contiguous() for tensor in host_operands)
            assert starts.data_ptr() % 16 == columns.data_ptr() % 16 == 0, "the indices are misaligned"
            # cuSPARSE accepts unsorted columns, but not duplicates.
            matrix = sp.csr_array((np.ones(len(columns)), columns, starts), (len(starts) - 1, len(right)))
            matrix.check_format()
            assert matrix.tocoo().tocsr().nnz == len(columns), "the matrix has duplicate entries"
            result = function(*host_operands)
        return OnDevice(result)

    return patch.object(sparse, function_name, run_on_host)


@contextmanager
def simulated_gpu(has_separate_rng=False):
    """Inside it, `use_gpu` chooses DEVICE."""
    load, traffic = torch.load, Traffic(has_separate_rng)

    def load_to_device(file, map_location=None, **options):
        content = load(file, map_location=CPU, **options)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(map_location), content)

    with (
        _simulate_cusparse("_multiply_csr", traffic),
        _simulate_cusparse("_multiply_at_entries", traffic),
        patch.object(sparse, "load_torch_scatter", lambda: None),
        patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["cpu", "meta"]),
        patch.object(config_hooks, "choose_device", lambda settings: DEVICE if settings["use_gpu"] else CPU),
        patch.object(torch, "load", load_to_device),
        traffic,
        patch.object(torch.cuda, "set_sync_debug_mode", traffic.set_sync_debug_mode),
    ):
        yield traffic
