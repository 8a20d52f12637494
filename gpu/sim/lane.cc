/* The built-in functions, as the running lane sees them: it states what it waits for, and stops. */
#include "gpu/sim/grid.h"

namespace simt
{
constexpr size_t SHARED_ALIGN = 1024;
constexpr int SHARED_POISON = 0xcd;

static Grid *kernel_or_null()
{
	return running && running->lane ? running : nullptr;
}

static Grid &kernel(const char *what)
{
	Grid *grid = kernel_or_null();

	if (!grid)
		die("%s outside a kernel", what);
	return *grid;
}

void switch_point()
{
	Grid *grid = kernel_or_null();

	if (grid && !grid->budget--)
		grid->suspend();
}

void before_access(const void *address, size_t size_bytes)
{
	Grid *grid = kernel_or_null();

	if (!grid)
		return;
	if ((uintptr_t)address & (size_bytes - 1))
		report(*grid, *grid->warp, "misaligned atomic access");
	for (const Range &range : grid->launch.host_only) {
		if (range.holds((uintptr_t)address))
			report(*grid, *grid->warp,
			       "registered memory used by its host address; use cuMemHostGetDevicePointer");
	}
	switch_point();
}

void note_progress()
{
	if (Grid *grid = kernel_or_null()) {
		grid->progressed = true;
		grid->lane->sleep_chain = 0;
	}
}

void note_atomic()
{
	if (Grid *grid = kernel_or_null())
		grid->atomics++;
}

void note_fence(bool full)
{
	if (Grid *grid = kernel_or_null())
		++(full ? grid->full_fences : grid->light_fences);
	switch_point();
}

uint64_t collective(Op op, unsigned mask, uint64_t value, Where where, int operand, int width)
{
	Grid &grid = kernel("a warp collective");
	Lane &lane = *grid.lane;

	lane.op = op;
	lane.mask = mask;
	lane.value = value;
	lane.where = where;
	lane.operand = operand;
	lane.width = width;
	grid.warp->meeting |= grid.lane_bit();
	if (!(mask & grid.lane_bit()))
		report(grid, *grid.warp, "a lane is missing from its own mask");
	if (width < 1 || width > warpSize || (width & (width - 1)))
		report(grid, *grid.warp, "a shuffle's width must be a power of two, at most 32");
	grid.block_in(grid.warp->meeting);
	return lane.result;
}

int barrier(bool vote, Where where)
{
	Grid &grid = kernel("__syncthreads");

	grid.lane->where = where;
	grid.warp->block->barred++;
	grid.warp->block->votes += vote;
	grid.block_in(grid.warp->barred);
	return grid.lane->result;
}

void *shared_memory(const void *key, size_t size_bytes)
{
	Grid &grid = kernel("a __shared__ variable");
	std::shared_ptr<void> &memory = grid.warp->block->shared[key];

	if (!memory) {
		size_t size = key ? size_bytes : grid.launch.config.shared_bytes;
		void *bytes;

		if (size > MAX_SHARED_BYTES || posix_memalign(&bytes, SHARED_ALIGN, size))
			report(grid, *grid.warp, "too much __shared__ memory");
		memory.reset(memset(bytes, SHARED_POISON, size), free);
	}
	return memory.get();
}
} // namespace simt

unsigned __activemask()
{
	simt::Grid &grid = simt::kernel("__activemask");

	grid.lane->value = simt::fiber_call_chain(grid.lane->fiber);
	grid.block_in(grid.warp->gathering);
	return grid.lane->result;
}

void __nanosleep(unsigned ns)
{
	simt::Grid &grid = simt::kernel("__nanosleep");
	simt::Lane &lane = *grid.lane;
	uint64_t chain = grid.launch.options.exact_time ? 0 : simt::fiber_call_chain(lane.fiber);

	/* A back-off that starts over has seen progress. */
	lane.sleeps = chain == lane.sleep_chain && ns >= lane.sleep_ns ? lane.sleeps + 1 : 0;
	lane.sleep_chain = chain;
	lane.sleep_ns = ns;
	grid.block_in(grid.warp->dozing);
}

void __trap()
{
	simt::Grid &grid = simt::kernel("__trap");

	grid.trapped = true;
	grid.suspend();
	abort();
}

/* The clock runs at 1 GHz. */
long long clock64()
{
	simt::switch_point();
	return simt_now_ns();
}
