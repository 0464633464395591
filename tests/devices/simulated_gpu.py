"""A simulated CUDA device, which finds tensors on the wrong device and counts synchronizations without a GPU.

Its tensors report `cuda:0` and compute on the CPU. They follow CUDA's autocast rules, and raise where CUDA raises:

    def generate():
        recon = ReCon(device="cuda")
        with count_syncs() as syncs:
            recon.augment(image, boxes, labels)
        return syncs

    print(run_on_simulated_gpu(generate).most_common())

It does not model time or memory. torch has no public API for faking a device, so this module uses private names.
"""

import inspect
import multiprocessing
import threading
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.checkpoint import GraphExecGroup

import lightning_synth

aten = torch.ops.aten
GPU = torch.device("cuda", 0)

_PACKAGE = f"{Path(lightning_synth.__file__).parent}/"
_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_NEED_VALUES = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount)
_counters = []
_jobs = []


def run_on_simulated_gpu(job):
    """Return `job()`. It runs in a forked process, because the changes to torch cannot be undone."""
    _jobs[:] = [job]  # the fork inherits it, so that it need not be picklable
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_run_job).result()


@contextmanager
def count_syncs():
    """Yield a `Counter` of synchronizations, keyed by the line in the package that caused each."""
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        return cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=GPU, **layout)

    def __init__(self, values):
        self.on_host = values

    def __repr__(self):
        return f"GpuTensor({self.on_host})"

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":  # which no operator reports
            self.on_host = value.on_host

    def untyped_storage(self):  # safetensors looks for shared memory before it saves
        return self.on_host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @torch.no_grad()
    def backward(self):
        """Autograd's own engine asks the driver for streams, so this walks the graph, from the latest node back."""
        pending = defaultdict(dict, {self.grad_fn: {0: torch.ones_like(self)}})
        with GraphExecGroup():  # gradient checkpointing then recomputes each part once
            while pending:
                node = max(pending, key=lambda node: node._sequence_nr())
                input_gradients = pending.pop(node)
                gradients = _flatten([node(*map(input_gradients.get, range(len(node._input_metadata))))])
                for (parent, slot), gradient in zip(node.next_functions, gradients, strict=True):
                    if parent and gradient is not None:
                        metadata = parent._input_metadata[slot]
                        gradient = gradient.sum_to_size(metadata.shape).to(metadata.dtype)
                        pending[parent][slot] = gradient + pending[parent].get(slot, 0)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _simulate_operator(operator, args, kwargs or {})


class _Interception(TorchDispatchMode):
    """Also catches the operators that create a tensor on the device without any input tensor."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _simulate_operator(operator, args, kwargs or {})


def _simulate_operator(operator, args, kwargs):
    inputs = [leaf for leaf in _flatten([*args, *kwargs.values()]) if isinstance(leaf, torch.Tensor)]
    on_gpu = {id(tensor.on_host): tensor for tensor in inputs if isinstance(tensor, GpuTensor)}
    target = args[0].device if operator.overloadpacket is aten.copy_ else kwargs.get("device")
    ends_on_gpu = bool(on_gpu) if target is None else torch.device(target).type == "cuda"
    if not (on_gpu or ends_on_gpu):
        return operator(*args, **kwargs)

    _check_devices(operator, args, kwargs, inputs)
    if _causes_sync(operator, args, kwargs, inputs, ends_on_gpu):
        _count_sync()
    host_args, host_kwargs = _map_tensors(_get_host_tensor, (args, kwargs))
    host_kwargs |= {name: value for name, value in [("device", "cpu"), ("pin_memory", False)] if name in kwargs}
    if (
        operator.overloadpacket in (aten._softmax, aten._log_softmax) and args[2]
    ):  # Only CUDA upcasts inside the kernel.
        host_args = host_args[0].float(), args[1], False
    result = operator(*host_args, **host_kwargs)
    if not ends_on_gpu:
        return result
    changed = on_gpu if operator._schema.is_mutable else {}
    result = _map_tensors(lambda tensor: changed[id(tensor)] if id(tensor) in changed else GpuTensor(tensor), result)
    reshapes_in_place = torch.Tag.inplace_view in operator.tags
    return return_and_correct_aliasing(operator, args, kwargs, result) if reshapes_in_place else result


def _flatten(arguments):
    return [item for value in arguments for item in (value if isinstance(value, list | tuple) else [value])]


def _map_tensors(function, value):
    """torch's `tree_map_only` would double the time of a test."""
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: _map_tensors(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def _get_host_tensor(tensor):
    return tensor.on_host if isinstance(tensor, GpuTensor) else tensor


def _check_devices(operator, args, kwargs, inputs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} samples on the GPU from a generator on the CPU")
    if operator.overloadpacket in _INDEXING and args[0].is_cuda:
        inputs = [args[0], *args[2:3]]  # indices may be on the host
    may_mix = operator.overloadpacket is aten.copy_
    has_cpu_input = any(tensor.is_cpu and tensor.ndim for tensor in inputs)
    if not may_mix and has_cpu_input and any(tensor.is_cuda for tensor in inputs):
        raise RuntimeError(f"{operator} was given tensors on both the CPU and the GPU")


def _causes_sync(operator, args, kwargs, inputs, ends_on_gpu):
    if operator.overloadpacket in _COPIES:
        non_blocking = kwargs.get("non_blocking") or any(args[2:])
        return inputs[-1].is_cuda != ends_on_gpu and not non_blocking
    if operator.overloadpacket in _INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in args[1] if index is not None)
    return operator.overloadpacket in _NEED_VALUES


def _count_sync():
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    line = f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}" if frame else "elsewhere"
    for counter in _counters:
        counter[line] += 1


def _create_tensor_from_host_values(make_tensor, data, *args, **kwargs):
    """`torch.tensor` reads a list of tensors where no operator reports it."""
    if isinstance(data, list | tuple):
        data = _map_tensors(torch.Tensor.cpu, data)
    return make_tensor(data, *args, **kwargs)


def _run_job():
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    torch._C._ensureCUDADeviceGuardSet()
    torch.cuda.is_available = lambda: False  # A real GPU must not be queried for memory or run kernels.
    torch.cuda._lazy_init = lambda: None
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True
    event = SimpleNamespace(synchronize=_count_sync)
    torch.cuda.current_stream = lambda device: SimpleNamespace(record_event=lambda: event)
    torch.backends.cudnn.enabled = False
    torch.__future__.set_swap_module_params_on_conversion(True)  # or `Module.to` would lose the subclass
    _device_constructors()  # `with torch.device(...)` must list the real `torch.tensor`, and lists it once
    torch.tensor = partial(_create_tensor_from_host_values, torch.tensor)
    threading.Thread.run = _enable_simulation()(threading.Thread.run)
    with sdpa_kernel(SDPBackend.MATH), _enable_simulation():
        return _jobs[0]()


@contextmanager
def _enable_simulation():
    """Apply the thread-local settings of the simulation."""
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then moves its result where we can see it
    with _Interception():
        yield
