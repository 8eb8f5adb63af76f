"""Opens a token from gpupool's share(), with the standard library alone, and gives PyTorch the same memory.

    from shared_tensor import SharedMemory
    tensor = SharedMemory(token).tensor("<f4")

Run as a program, it doubles the floats behind the token on its standard input.
src/device/sharing/README.md has the handshake.
"""

import ctypes
import json
import math
import os
import re
import socket
import struct
import sys

PATIENCE_SECONDS = 10
POSIX_FILE_DESCRIPTOR = 1
ON_DEVICE = 1
READ, READ_WRITE = 1, 3

size_t = ctypes.c_size_t
u64 = ctypes.c_uint64


def claim(token):
    """Gives the owner its token. Returns the terms, and a descriptor that the caller has to close."""
    parts = re.fullmatch(r"gpupool1\.memory\.\d+\.(?P<name>[0-9a-f]{16})\.[0-9a-f]{32}", token)
    if not parts:
        raise ValueError("That is not a version 1 token for a real GPU's memory")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as owner:
        owner.settimeout(PATIENCE_SECONDS)
        try:
            owner.connect("\0gpupool1-" + parts["name"])
            _pid, uid, _gid = struct.unpack("iII", owner.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid != os.geteuid():
                raise PermissionError(f"The token is user {uid}'s, and this process runs as user {os.geteuid()}")
            owner.send(token.encode())
            reply, descriptors, _flags, _address = socket.recv_fds(owner, 1024, 1)
        except socket.timeout:
            raise TimeoutError("The token's owner does not answer: its event loop has to turn") from None
        except ConnectionError:
            reply = b""
    if not reply:
        raise LookupError("The token was withdrawn, or its owner has exited")
    terms = json.loads(reply)
    if not descriptors:
        raise RuntimeError(f"The token's owner could not pass the memory on: {terms.get('error')}")
    return terms, descriptors[0]


class Cuda:
    """libcuda, with each call checked."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.cuInit(0)

    def __getattr__(self, name):
        def call(*arguments):
            status = getattr(self.library, name)(*arguments)
            if status != 0:
                raise RuntimeError(f"{name} failed with CUDA error {status}")

        return call

    def output(self, kind, name, *arguments):
        """For the calls whose first parameter is their result."""
        result = kind()
        getattr(self, name)(ctypes.byref(result), *arguments)
        return result

    def find(self, uuid):
        """Ordinals differ between processes, as CUDA_VISIBLE_DEVICES does."""
        for ordinal in range(self.output(ctypes.c_int, "cuDeviceGetCount").value):
            device = self.output(ctypes.c_int, "cuDeviceGet", ordinal)
            if bytes(self.output(ctypes.c_ubyte * 16, "cuDeviceGetUuid_v2", device)).hex() == uuid:
                return ordinal, device
        raise LookupError(f"The token is for GPU-{uuid[:8]}…, which this process cannot see")


class SharedMemory:
    """Stays valid, even if the owner exits, until it and every tensor made from it have been collected."""

    def __init__(self, token):
        self._address = self._mapped = None
        terms, descriptor = claim(token.strip())
        try:
            self._cuda = Cuda()
            self.ordinal, device = self._cuda.find(terms["gpu"])
            self._context = self._cuda.output(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", device)
            self._in_context(self._map, terms, descriptor)
        finally:
            os.close(descriptor)
        self.address = self._address.value + terms["offset"]
        self.byte_length = terms["byteLength"]
        self.read_only = terms["readOnly"]

    def _in_context(self, action, *arguments):
        previous = self._cuda.output(ctypes.c_void_p, "cuCtxGetCurrent")
        self._cuda.cuCtxSetCurrent(self._context)
        try:
            action(*arguments)
        finally:
            self._cuda.cuCtxSetCurrent(previous)

    def _map(self, terms, descriptor):
        cuda, self._size = self._cuda, size_t(terms["pageBytes"])
        self._address = cuda.output(u64, "cuMemAddressReserve", self._size, size_t(0), u64(0), u64(0))
        page = cuda.output(u64, "cuMemImportFromShareableHandle", ctypes.c_void_p(descriptor), POSIX_FILE_DESCRIPTOR)
        try:
            cuda.cuMemMap(self._address, self._size, size_t(0), page, u64(0))
            self._mapped = True
        finally:
            # The mapping holds the memory from here on.
            cuda.cuMemRelease(page)
        access = (ctypes.c_int * 3)(ON_DEVICE, self.ordinal, READ if terms["readOnly"] else READ_WRITE)
        cuda.cuMemSetAccess(self._address, self._size, access, size_t(1))

    def _unmap(self):
        if self._mapped:
            # Unmapping waits for no kernel by itself.
            self._cuda.cuCtxSynchronize()
            self._cuda.cuMemUnmap(self._address, self._size)
        self._cuda.cuMemAddressFree(self._address, self._size)

    def __del__(self):
        if self._address is not None and not sys.is_finalizing():
            self._in_context(self._unmap)

    def array(self, typestr="|u1", shape=None):
        """For any library that knows __cuda_array_interface__. typestr is NumPy's, such as "<f4"."""
        return Array(self, typestr, shape)

    def tensor(self, typestr="|u1", shape=None):
        import torch

        return torch.as_tensor(self.array(typestr, shape), device=f"cuda:{self.ordinal}")


class Array:
    def __init__(self, memory, typestr, shape):
        width = int(typestr[2:])
        shape = (memory.byte_length // width,) if shape is None else tuple(shape)
        if math.prod(shape) * width > memory.byte_length:
            raise ValueError(f"A shape of {shape} in {typestr} does not fit in {memory.byte_length} bytes")
        self.memory = memory
        # PyTorch refuses an array that says it is read-only. The mapping still is, and a write to it faults.
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": typestr,
            "data": (memory.address, False),
        }


if __name__ == "__main__":
    import torch

    values = SharedMemory(sys.stdin.readline()).tensor("<f4")
    print(f"Doubling {values.numel()} floats that add up to {values.sum().item()}")
    values.mul_(2)
    torch.cuda.synchronize(values.device)
