"""A mock GPU. It computes on the CPU, but rejects mixed devices as CUDA does, and float64 as MPS does.

Importing this module patches torch permanently, so it needs a separate process. It has no autocast, cuDNN or NCCL.
"""

import os
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
# These accept indices on the CPU.
INDEXING_OPERATORS = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class MockBackend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=0):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=0):
        torch.set_rng_state(state)

    def set_device(self, device):
        pass

    def empty_cache(self):
        pass


backend_registration._setup_privateuseone_for_python_backend("mock", MockBackend())
os.environ["ACCELERATE_TORCH_DEVICE"] = "mock:0"
torch.accelerator.empty_cache = lambda: None
DEVICE = torch.device("mock:0")


def is_mock_device(device):
    return device is not None and torch.device(device).type == "mock"


class MockDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64:
            raise TypeError("the device has no float64")
        layout = {
            "strides": cpu_tensor.stride(),
            "storage_offset": cpu_tensor.storage_offset(),
            "dtype": cpu_tensor.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, cpu_tensor.shape, device=DEVICE, **layout)
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def __repr__(self):
        return f"MockDeviceTensor({self.cpu_tensor})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("a tensor on the mock device cannot be converted to a NumPy array")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})


def map_nested(function, value):
    """Apply `function` to each leaf of nested lists and tuples. torch's `tree_map` takes longer than most operators."""
    if isinstance(value, list | tuple):
        return type(value)([map_nested(function, item) for item in value])
    return function(value)


def unwrap_tensor(value):
    return value.cpu_tensor if isinstance(value, MockDeviceTensor) else value


def dispatch_operator(operator, args, kwargs):
    leaves = []
    map_nested(leaves.append, [*args, *kwargs.values()])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    device_inputs = {id(tensor.cpu_tensor): tensor for tensor in tensors if isinstance(tensor, MockDeviceTensor)}
    target_device, overload_packet = kwargs.get("device"), operator.overloadpacket
    if not device_inputs and not is_mock_device(target_device):
        return operator(*args, **kwargs)
    cpu_inputs = [tensor for tensor in tensors if not isinstance(tensor, MockDeviceTensor) and tensor.ndim]
    if overload_packet in INDEXING_OPERATORS and isinstance(args[0], MockDeviceTensor):
        cpu_inputs = [tensor for tensor in cpu_inputs if not any(tensor is index for index in args[1])]
    if (device_inputs and cpu_inputs and overload_packet is not aten.copy_) or kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator}: expected all tensors on one device")
    cpu_args = map_nested(unwrap_tensor, args)
    cpu_kwargs = {name: map_nested(unwrap_tensor, value) for name, value in kwargs.items()}
    if is_mock_device(target_device):
        cpu_kwargs["device"] = torch.device("cpu")
    result = operator(*cpu_args, **cpu_kwargs)
    moves_to_cpu = target_device is not None and not is_mock_device(target_device)
    copies_to_cpu = overload_packet is aten.copy_ and not isinstance(args[0], MockDeviceTensor)
    if moves_to_cpu or copies_to_cpu:
        return result

    def wrap_tensor(value):
        if not isinstance(value, torch.Tensor):
            return value
        is_mutated_input = operator._schema.is_mutable and id(value) in device_inputs
        return device_inputs[id(value)] if is_mutated_input else MockDeviceTensor(value)

    result = map_nested(wrap_tensor, result)
    is_view = torch.Tag.inplace_view in operator.tags
    return return_and_correct_aliasing(operator, args, kwargs, result) if is_view else result


class MockDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})


class MockFunctionMode(TorchFunctionMode):
    """Emulates the steps that torch runs in C++ before it dispatches an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("tensor", "as_tensor") and is_mock_device(kwargs.get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if not (args and isinstance(args[0], MockDeviceTensor)):
            return function(*args, **kwargs)
        if name == "new_tensor":
            return args[0].cpu_tensor.new_tensor(*args[1:], **kwargs).to(DEVICE)
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part, dtype=torch.long) if isinstance(part, list) else part for part in index)
            args = (args[0], index, *args[2:])
        if name == "__setitem__" and not isinstance(args[2], torch.Tensor):
            args = (*args[:2], torch.full((), args[2], dtype=args[0].dtype, device=DEVICE))
        if name == "gru":
            assert all(isinstance(part, MockDeviceTensor) for part in [args[1], *args[2]]) and args[1].is_contiguous()
            cpu_args = map_nested(lambda value: value.cpu() if isinstance(value, MockDeviceTensor) else value, args)
            return tuple(part.to(DEVICE) for part in function(*cpu_args))
        return function(*args, **kwargs)


@contextmanager
def use_mock_device():
    with MockDispatchMode(), MockFunctionMode():
        yield
