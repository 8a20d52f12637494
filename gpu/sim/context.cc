/* The test double's contexts, and each thread's stack of them. */
#include "gpu/sim/driver.h"

namespace simt
{
/* Plain data, so that calls from other thread-local destructors still find it. */
static thread_local struct {
	CUcontext entries[64];
	unsigned depth;
} stack;

CUcontext current_context()
{
	return stack.depth ? stack.entries[stack.depth - 1] : nullptr;
}

static CUresult push_context(CUcontext context)
{
	if (context != &driver().contexts[0] && context != &driver().contexts[1])
		return CUDA_ERROR_INVALID_CONTEXT;
	if (stack.depth == std::size(stack.entries))
		die("%u contexts pushed and not popped", stack.depth);
	stack.entries[stack.depth++] = context;
	return CUDA_SUCCESS;
}

static void empty_context(CUcontext context)
{
	drop_streams(context);
	drop_modules(context);
	drop_memory(context);
	context->fault = CUDA_SUCCESS;
}
} // namespace simt

using namespace simt;

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	ENTER_DEVICE(device);
	if (context) {
		driver().contexts[device].retains++;
		driver().contexts[device].dormant = false;
		driver().counters.retains++;
	}
	return put(context, &driver().contexts[device]);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
	ENTER_DEVICE(device);
	CUcontext context = &driver().contexts[device];

	if (context->retains == 1)
		synchronize(context);
	if (!context->retains)
		return CUDA_ERROR_INVALID_CONTEXT;
	driver().counters.retains--;
	if (--context->retains == 0)
		empty_context(context);
	return CUDA_SUCCESS;
}

/* The context stays current wherever it was, but is of no use until it is retained again. */
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
	ENTER_DEVICE(device);
	CUcontext context = &driver().contexts[device];

	synchronize(context);
	empty_context(context);
	context->dormant = true;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
	ENTER_DEVICE(device);
	if (CUresult error = put(flags, 0))
		return error;
	return put(active, driver().contexts[device].is_active());
}

/* There are only primary contexts. KvikIO looks these three up, and does not call them. */
extern "C" CUresult cuCtxCreate_v2(CUcontext *, unsigned, CUdevice)
{
	SIMT_ENTER(init);
	return CUDA_ERROR_NOT_SUPPORTED;
}

extern "C" CUresult cuCtxCreate_v4(CUcontext *, void *, unsigned, CUdevice)
{
	SIMT_ENTER(init);
	return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuCtxDestroy_v2(CUcontext)
{
	SIMT_ENTER(init);
	return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
	SIMT_ENTER(init);
	return put(context, current_context());
}

CUresult cuCtxSetCurrent(CUcontext context)
{
	SIMT_ENTER(init);
	unsigned depth = stack.depth;

	stack.depth -= depth != 0;
	CUresult error = context ? push_context(context) : CUDA_SUCCESS;
	if (error)
		stack.depth = depth;
	return error;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
	SIMT_ENTER(init);
	return push_context(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
	SIMT_ENTER(init);
	if (!stack.depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	put(context, current_context());
	stack.depth--;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
	SIMT_ENTER(init);
	CUcontext context = current_context();

	if (!context)
		return CUDA_ERROR_INVALID_CONTEXT;
	if (!context->retains)
		return CUDA_ERROR_CONTEXT_IS_DESTROYED;
	return context->fault ? context->fault : put(device, context->device);
}

CUresult cuCtxGetApiVersion(CUcontext context, unsigned *version)
{
	SIMT_ENTER(init);
	context = context ?: current_context();
	return context && context->is_active() ? put(version, 3020) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSynchronize(void)
{
	SIMT_ENTER(context);
	return synchronize(current_context());
}
