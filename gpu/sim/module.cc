/* The test double's modules and launches. A module's image is ignored: its kernels are those
 * that simulator-compiled code in this process has registered. */
#include <dlfcn.h>
#include <string>

#include "gpu/sim/driver.h"
#include "gpu/sim/grid.h"

struct CUfunc_st {
	const char *name;
	simt::Binder binder;
};

struct CUmod_st {
	CUcontext context;
	std::map<std::string, CUfunc_st> functions;
};

namespace simt
{
constexpr unsigned MAX_GRID_YZ = 65535, MAX_BLOCK_Z = 64, BLOCK_REGISTERS = 65536;

/* Filled by constructors, before a test has had the chance to set the driver's environment. */
static std::mutex kernels_lock;
static auto &kernels = *new std::map<std::string, CUfunc_st>;
static auto &modules = *new std::map<CUmodule, std::unique_ptr<CUmod_st>>;

bool register_kernel(const char *name, Binder binder)
{
	std::lock_guard<std::mutex> hold(kernels_lock);

	kernels[name] = { name, binder };
	return true;
}

void drop_modules(CUcontext context)
{
	driver().counters.modules -= erase_owned(modules, context);
}

bool valid_config(const Config &config)
{
	const dim3 &grid = config.grid, &block = config.block;

	return grid.x && grid.x <= INT32_MAX && grid.y && grid.y <= MAX_GRID_YZ && grid.z &&
	       grid.z <= MAX_GRID_YZ && block.x && block.y && block.z && block.z <= MAX_BLOCK_Z &&
	       (uint64_t)block.x * block.y <= MAX_BLOCK_THREADS / block.z &&
	       config.shared_bytes <= MAX_SHARED_BYTES;
}

/* Each thread gets a multiple of 8 registers, and a block gets them for 4 warps at a time. */
static bool has_registers(const dim3 &block)
{
	const char *given = getenv("GNV_SIMT_REGISTERS");
	uint64_t each = given && *given ? (uint32_t)strtoul(given, nullptr, 10) : 64;

	return (each + 7) / 8 * 8 * ((block.x * block.y * block.z + 127) / 128 * 128) <=
	       BLOCK_REGISTERS;
}

static CUresult run_kernel(const Launch &launch)
{
	Grid grid(launch);
	bool finished = grid.run();
	std::lock_guard<std::mutex> hold(driver().lock);

	driver().counters.switches += grid.switches;
	driver().counters.atomics += grid.atomics;
	driver().counters.full_fences += grid.full_fences;
	driver().counters.light_fences += grid.light_fences;
	return finished ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

static CUresult enqueue_kernel(const char *name, const Config &config,
			       const std::shared_ptr<const Call> &call)
{
	Launch launch = { name, config, call, driver().options, host_only_ranges() };
	CUcontext context = nullptr;

	if (!call || !valid_config(config))
		return CUDA_ERROR_INVALID_VALUE;
	if (!has_registers(config.block))
		return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
	if (stream_context(config.stream, &context) || context != current_context())
		return CUDA_ERROR_INVALID_HANDLE;
	launch.options.seed += driver().launches_since_options++ << 32;
	driver().counters.launches++;
	return enqueue(config.stream, { [launch] { return run_kernel(launch); } });
}

CUresult launch_call(const char *name, const Config &config,
		     const std::shared_ptr<const Call> &call)
{
	SIMT_ENTER(context);
	return enqueue_kernel(name, config, call);
}

static bool is_loaded(CUfunction function)
{
	for (const auto &[handle, module] : modules) {
		for (const auto &entry : module->functions) {
			if (&entry.second == function)
				return module->context == current_context();
		}
	}
	return false;
}
} // namespace simt

using namespace simt;

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	const char *path = getenv("GNV_SIMT_KERNELS");

	if (path && *path && !dlopen(path, RTLD_NOW))
		die("GNV_SIMT_KERNELS: %s", dlerror());
	SIMT_ENTER(context);
	if (!module || !image)
		return CUDA_ERROR_INVALID_VALUE;
	/* The real driver may wait for running kernels here, so lazy loading can deadlock. */
	if (CUresult fault = synchronize(current_context()))
		return fault;
	std::lock_guard<std::mutex> hold_kernels(kernels_lock);

	*module = new CUmod_st{ current_context(), kernels };
	modules[*module].reset(*module);
	driver().counters.modules++;
	return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
	SIMT_ENTER(context);
	synchronize(current_context());
	if (!modules.erase(module))
		return CUDA_ERROR_INVALID_HANDLE;
	driver().counters.modules--;
	return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
	SIMT_ENTER(context);
	if (!modules.count(module))
		return CUDA_ERROR_INVALID_HANDLE;
	if (!name)
		return CUDA_ERROR_INVALID_VALUE;
	auto found = module->functions.find(name);

	return found == module->functions.end() ? CUDA_ERROR_NOT_FOUND
						: put(function, &found->second);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
			unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
			CUstream stream, void **params, void **extra)
{
	SIMT_ENTER(context);
	Config config({ grid_x, grid_y, grid_z }, { block_x, block_y, block_z }, shared_bytes,
		      stream);

	if (!is_loaded(function))
		return CUDA_ERROR_INVALID_HANDLE;
	if (extra)
		return CUDA_ERROR_NOT_SUPPORTED;
	return enqueue_kernel(function->name, config,
			      std::shared_ptr<const Call>(function->binder(params)));
}
