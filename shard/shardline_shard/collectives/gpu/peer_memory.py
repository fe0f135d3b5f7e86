"""GPU memory that ranks share, mapped end to end into one range of addresses.

The driver frees a `cuMemCreate` allocation only once its every mapping, handle and exported
descriptor has gone, so a survivor may go on touching a dead peer's region. Memory shared by
`cudaIpcGetMemHandle` has no such promise.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class DriverError(OSError):
    """A call to the CUDA driver failed."""


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    result, *values = function(*arguments)
    if result != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function.__name__} failed with {result.name}")
    return values[0] if values else None


class PeerMemory:
    """One GPU's view of the regions. `gpu` is its index, as torch counts."""

    def __init__(self, gpu: int, regions: int, region_bytes: int) -> None:
        self._gpu, self._region_bytes = gpu, region_bytes
        call(driver.cuInit, 0)
        # The primary context is torch's too. It is kept until the process ends.
        self._context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, gpu))
        self._enter()
        size = regions * region_bytes
        self.address = int(call(driver.cuMemAddressReserve, size, 0, 0, 0))
        self._undo = ExitStack()
        self._undo.callback(driver.cuMemAddressFree, self.address, size)

    def create(self, region: int) -> int:
        """Fills a region with zeroed memory on this GPU. The caller closes the descriptor."""
        self._enter()
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _DESCRIPTOR
        self._locate(properties.location)
        handle = call(driver.cuMemCreate, self._region_bytes, properties, 0)
        self._map(region, handle)
        self.run(driver.cuMemsetD8, self.start_of(region), 0, self._region_bytes)
        return int(call(driver.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))

    def attach(self, region: int, fd: int) -> None:
        """Fills a region with memory that another process created."""
        self._enter()
        self._map(region, call(driver.cuMemImportFromShareableHandle, fd, _DESCRIPTOR))

    def start_of(self, region: int) -> int:
        return self.address + region * self._region_bytes

    def run(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> None:
        """Makes a driver call on this GPU, and waits for it."""
        self._enter()
        call(function, *arguments)
        call(driver.cuCtxSynchronize)

    def close(self) -> None:
        """No kernel of this process may still be using the window. Those of peers may."""
        self._undo.close()

    def _map(self, region: int, handle: Any) -> None:
        start = self.start_of(region)
        self._undo.callback(driver.cuMemRelease, handle)
        call(driver.cuMemMap, start, self._region_bytes, 0, handle, 0)
        self._undo.callback(driver.cuMemUnmap, start, self._region_bytes)
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        call(driver.cuMemSetAccess, start, self._region_bytes, [access], 1)

    def _locate(self, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._gpu

    def _enter(self) -> None:
        call(driver.cuCtxSetCurrent, self._context)
