/* What the test double tells of an address. */
#include "gpu/sim/driver.h"

namespace simt
{
/* 0 if kernels of the current context can't reach it. There is no peer access. */
static uintptr_t kernel_address(const Memory *memory, uintptr_t address)
{
	CUcontext context = current_context();

	if (memory && memory->kind == Kind::device && context && memory->context != context)
		return 0;
	if (memory)
		return memory->on_device(address);
	return context && !find_reservation(address).size &&
			       device_attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
						context->device)
		       ? address
		       : 0;
}

/* Memory that CUDA doesn't know gets null values. The range of a reserved address is its whole
 * reservation, mapped or not, and its mapping is its chunk. */
static CUresult pointer_attribute(void *value, CUpointer_attribute attribute, const Memory *known,
				  uintptr_t address)
{
	const Memory memory = known ? *known : Memory{};
	bool on_host = memory.kind == Kind::pinned || memory.kind == Kind::registered;
	uintptr_t offset = known ? memory.on_device(address) - memory.device_start : 0;
	Range reservation = find_reservation(address);
	Range mapping = { known ? address - offset : 0, memory.range.size };
	Range range = reservation.size ? reservation : mapping;

	switch (attribute) {
	case CU_POINTER_ATTRIBUTE_CONTEXT:
		return put((CUcontext *)value,
			   memory.pooled || reservation.size ? nullptr : memory.context);
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
		return put((unsigned *)value, !known    ? 0
					      : on_host ? CU_MEMORYTYPE_HOST
							: CU_MEMORYTYPE_DEVICE);
	case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
		return put((CUdeviceptr *)value, kernel_address(known, address));
	case CU_POINTER_ATTRIBUTE_HOST_POINTER:
		return put((void **)value, memory.kind == Kind::device
						   ? nullptr
						   : (void *)(memory.range.start + offset));
	case CU_POINTER_ATTRIBUTE_BUFFER_ID:
		return put((unsigned long long *)value, memory.id);
	case CU_POINTER_ATTRIBUTE_IS_MANAGED:
		return put((unsigned *)value, memory.kind == Kind::managed);
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		return put((int *)value, known ? memory.context->device : CU_DEVICE_INVALID);
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
		return put((CUdeviceptr *)value, range.start);
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
		return put((size_t *)value, range.size);
	case CU_POINTER_ATTRIBUTE_MAPPED:
		return put((unsigned *)value, known != nullptr);
	case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
		return put((CUdeviceptr *)value, mapping.start);
	case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
		return put((size_t *)value, mapping.size);
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
}
} // namespace simt

using namespace simt;

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *host, unsigned flags)
{
	SIMT_ENTER(context);
	const Memory *memory = find_memory((uintptr_t)host);
	uintptr_t found = kernel_address(memory, (uintptr_t)host);

	if (flags || !found ||
	    (memory && (memory->kind == Kind::device || !memory->range.holds((uintptr_t)host))))
		return CUDA_ERROR_INVALID_VALUE;
	return put(address, found);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	SIMT_ENTER(context);
	const Memory *memory = find_memory(address);

	if (!memory)
		return CUDA_ERROR_NOT_FOUND;
	put(base, memory->device_start);
	put(size, memory->range.size);
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
	SIMT_ENTER(init);
	const Memory *memory = find_memory(address);

	if (!memory ||
	    (memory->kind == Kind::device && attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER))
		return CUDA_ERROR_INVALID_VALUE;
	return pointer_attribute(value, attribute, memory, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
				CUdeviceptr address)
{
	SIMT_ENTER(init);
	const Memory *memory = find_memory(address);

	if (!count || !attributes || !values)
		return CUDA_ERROR_INVALID_VALUE;
	for (unsigned i = 0; i < count; i++) {
		if (CUresult error = pointer_attribute(values[i], attributes[i], memory, address))
			return error;
	}
	return CUDA_SUCCESS;
}
