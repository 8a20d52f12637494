/* The test double's devices: their names and attributes. */
#include <string>

#include "gpu/sim/driver.h"

namespace simt
{
constexpr int ATTRIBUTE_DMA_BUF_MMAP = 152; /* newer than CUDA 13.0's header */

int device_attribute(int attribute, int device)
{
	std::string variable = "GNV_SIMT_ATTRIBUTE_" + std::to_string(attribute);
	const char *bar = getenv("GNV_SIMT_BAR");

	if (getenv(variable.c_str()))
		return env_number(variable.c_str(), 0, INT32_MAX);
	switch (attribute) {
	case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
		return MAX_BLOCK_THREADS;
	case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
		return MAX_SHARED_BYTES;
	case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
		return warpSize;
	case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
		return 4;
	case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
		return MAX_RESIDENT_THREADS / 4;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
		return 8;
	case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
		return 0xf0 + device;
	case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
	case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
	case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
	case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
	case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
		return 1;
	case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
	case ATTRIBUTE_DMA_BUF_MMAP:
		return bar && *bar;
	default:
		return attribute > 0 && attribute < ATTRIBUTE_DMA_BUF_MMAP ? 0 : -1;
	}
}
} // namespace simt

using namespace simt;

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	ENTER_DEVICE(ordinal);
	return put(device, ordinal);
}

CUresult cuDeviceGetCount(int *count)
{
	SIMT_ENTER(init);
	return put(count, driver().ndevices);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
	ENTER_DEVICE(device);
	if (!name || size <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(name, size, "SIMT simulator");
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
	ENTER_DEVICE(device);
	if (!uuid)
		return CUDA_ERROR_INVALID_VALUE;
	memset((void *)uuid, 'a' + device, 16);
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device)
{
	ENTER_DEVICE(device);
	if (!id || size <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(id, size, "0000:%02X:00.0",
		 device_attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
	ENTER_DEVICE(device);
	int found = device_attribute(attribute, device);

	return found < 0 ? CUDA_ERROR_INVALID_VALUE : put(value, found);
}

CUresult cuDeviceTotalMem_v2(size_t *size, CUdevice device)
{
	ENTER_DEVICE(device);
	return put(size, DEVICE_BYTES);
}
