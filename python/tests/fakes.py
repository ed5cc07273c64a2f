"""Producers of f16 and int8 tensors on the stand-ins' devices: a DLPack one, and the little of PyTorch that is used.

The stand-ins run queued work late, and end the process if unordered work touches the same memory.
"""

import contextlib
import ctypes
import os
import sys
import types
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

FLOAT16, INT8, UINT8 = np.dtype("f2"), np.dtype("i1"), np.dtype("u1")


class Vendor:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0, name

    def make(self, name, *arguments):
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle


def host(array):
    return c_void_p(array.ctypes.data)


class Cuda(Vendor):
    kind = "cuda"

    def __init__(self, ordinal):
        super().__init__(os.environ["COC_CUDA_LIBRARY_PATH"] + "/libcuda.so.1")
        self.ordinal = ordinal
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", ordinal))
        self.switch_stream()

    def switch_stream(self):
        self.stream = self.make("cuStreamCreateWithPriority", 1, 0)

    def allocate(self, size):
        return self.make("cuMemAlloc_v2", c_size_t(size))

    def submit(self, task):
        task()

    def upload(self, memory, array):
        self.call("cuMemcpyHtoDAsync_v2", memory, host(array), c_size_t(array.nbytes), self.stream)

    def download(self, memory, array):
        self.call("cuMemcpyDtoHAsync_v2", host(array), memory, c_size_t(array.nbytes), self.stream)

    def flush(self):
        pass

    def synchronize(self):
        self.call("cuStreamSynchronize", self.stream)


class Npu(Vendor):
    """As in torch_npu, an operator only reaches the stream once the task queue is emptied."""

    kind = "npu"

    def __init__(self, ordinal):
        super().__init__("libascendcl.so")
        self.ordinal, self.tasks = ordinal, []
        self.call("aclInit", None)
        self.call("aclrtSetDevice", ordinal)
        self.switch_stream()

    def switch_stream(self):
        self.flush()
        self.stream = self.make("aclrtCreateStream")

    def allocate(self, size):
        return self.make("aclrtMalloc", c_size_t(size), 0)

    def submit(self, task):
        self.tasks.append(task)

    def synchronize(self):
        self.call("aclrtSynchronizeStreamWithTimeout", self.stream, 60_000)

    def copy(self, target, source, size, direction):
        self.synchronize()
        self.call("aclrtMemcpy", target, c_size_t(size), source, c_size_t(size), direction)

    def upload(self, memory, array):
        self.copy(memory, host(array), array.nbytes, 1)

    def download(self, memory, array):
        self.copy(host(array), memory, array.nbytes, 2)

    def flush(self):
        while self.tasks:
            self.tasks.pop(0)()

    @property
    def npu_stream(self):
        self.flush()
        return self.stream.value


class Buffer:
    """Device memory with the layout of `array`, which must have no gaps."""

    def __init__(self, vendor, array):
        self.dtype = INT8 if array.dtype == INT8 else FLOAT16
        self.vendor, self.mirror = vendor, array.astype(self.dtype, order="K")
        self.memory = vendor.allocate(self.mirror.nbytes)
        self.shape, self.strides = array.shape, tuple(it // self.dtype.itemsize for it in self.mirror.strides)
        self.write(lambda: array)

    def write(self, values):
        memory, vendor, staged = self.memory, self.vendor, np.empty_like(self.mirror)
        vendor.submit(lambda: (np.copyto(staged, values()), vendor.upload(memory, staged)))

    def fetch(self):
        self.vendor.download(self.memory, self.mirror)
        return self.mirror.copy()

    def numpy(self):
        self.vendor.flush()
        return self.fetch()


class Managed(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


class Producer(Buffer):
    """A CUDA array of another library, which works on a stream of its own."""

    def __dlpack_device__(self):
        return 2, self.vendor.ordinal

    def __dlpack__(self, stream=None):
        event = self.vendor.make("cuEventCreate", 2)
        self.vendor.call("cuEventRecord", event, self.vendor.stream)
        self.vendor.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        self.lists = [np.array(numbers, "i8") for numbers in (self.shape, self.strides)]
        device, dtype = self.__dlpack_device__(), (0, 8, 1, 0) if self.dtype is INT8 else (2, 16, 1, 0)
        self.managed = Managed(self.memory, device, len(self.shape), dtype, *map(host, self.lists))
        new_capsule = ctypes.pythonapi.PyCapsule_New
        new_capsule.restype = ctypes.py_object
        return new_capsule(byref(self.managed), b"dltensor", None)

    def free(self):
        self.vendor.call("cuMemFree_v2", self.memory)


def install_torch(vendor):
    """Stands in for `torch` and `torch_npu`, and returns the class of their tensors."""

    class Tensor(Buffer):
        is_cpu, requires_grad, npu_format, version = False, False, 2, 0
        device = types.SimpleNamespace(type=vendor.kind, index=vendor.ordinal)

        def __init__(self, array):
            super().__init__(vendor, array)

        def __del__(self):
            # A caching allocator reuses the memory at once, for work on the current stream.
            if not sys.is_finalizing() and self.dtype is not UINT8:
                poison = 99 if self.dtype is INT8 else np.nan
                self.write(lambda: poison)

        def data_ptr(self):
            return self.memory.value

        def stride(self):
            return self.strides

        def storage_offset(self):
            return 0

        def untyped_storage(self):
            return types.SimpleNamespace(nbytes=lambda: self.mirror.nbytes)

        def is_neg(self):
            return False

        is_inference = is_neg

        def detach(self):
            return self

        def copy_(self, source):
            self.write(source.fetch)
            self.version += 1
            return self

    def shared(capsule):
        """A prepared weight's bytes, as `from_dlpack` gives them."""
        pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        managed = Managed.from_address(
            pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        )
        assert [*managed.device] == [{"cuda": 2, "npu": 12}[vendor.kind], vendor.ordinal]
        assert [*managed.dtype] == [1, 8, 1, 0]
        tensor = Tensor.__new__(Tensor)
        tensor.capsule, tensor.memory, tensor.dtype = capsule, c_void_p(managed.data), UINT8
        tensor.shape = tuple((ctypes.c_int64 * managed.ndim).from_address(managed.shape))
        tensor.strides, tensor.mirror = (tensor.shape[1], 1), np.empty(tensor.shape, UINT8)
        return tensor

    def increment_version(tensor):
        tensor.version += 1

    names = types.SimpleNamespace
    waits = {"is_current_stream_capturing": bool, "synchronize": lambda _: vendor.synchronize()}
    observers = (
        "_len_torch_dispatch_stack",
        "_len_torch_function_stack",
        "_are_functorch_transforms_active",
        "_is_tracing",
    )
    sys.modules["torch"] = names(
        Tensor=Tensor,
        nn=names(Parameter=type("Parameter", (Tensor,), {})),
        float16=FLOAT16,
        int8=INT8,
        uint8=UINT8,
        bfloat16=object(),
        float32=object(),
        empty=lambda shape, dtype, device: Tensor(np.full(shape, 99 if dtype is INT8 else np.nan, dtype)),
        inference_mode=contextlib.nullcontext,
        autograd=names(graph=names(increment_version=increment_version), forward_ad=names(_current_level=-1)),
        cuda=names(is_initialized=lambda: True, **waits),
        _C=names(
            _cuda_getCurrentRawStream=lambda _: vendor.stream.value,
            _dynamo=names(eval_frame=names(set_eval_frame=lambda _: None)),
            is_grad_enabled=lambda: True,
            **dict.fromkeys(observers, bool),
        ),
        fx=names(_symbolic_trace=names(is_fx_tracing=bool)),
        npu=names(current_stream=lambda _: vendor, **waits),
    )
    sys.modules["coc_ops.torch._packed"] = names(
        operands=lambda capsule, _, in_panels, packing: (shared(capsule), packing)
    )
    sys.modules["torch_npu"] = names(get_npu_format=lambda tensor: tensor.npu_format)
    return Tensor
