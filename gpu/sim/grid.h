/* One running kernel: its blocks, warps and lanes. All of it belongs to one OS thread.
 *
 * The scheduler (grid.cc) works in steps. A step picks a warp and runs its runnable lanes, one
 * after another, each until it blocks or has passed the step's number of switch points. Lanes
 * that took the same path thus stay together. Then warp.cc settles what they wait for. */
#ifndef GPU_SIM_GRID_H
#define GPU_SIM_GRID_H

#include <map>
#include <memory>
#include <queue>
#include <vector>

#include "gpu/sim/fiber.h"
#include "simt.h"
#include "simt_launch.h"

namespace simt
{
struct Launch {
	const char *name;
	Config config;
	std::shared_ptr<const Call> call;
	simt_options options;
	std::vector<Range> host_only; /* host addresses of memory that has another on the device */
};

/* The lanes in a mask, for a range-based for. */
struct Lanes {
	uint32_t mask;

	Lanes begin() const
	{
		return *this;
	}
	Lanes end() const
	{
		return { 0 };
	}
	bool operator!=(Lanes other) const
	{
		return mask != other.mask;
	}
	int operator*() const
	{
		return __builtin_ctz(mask);
	}
	void operator++()
	{
		mask &= mask - 1;
	}
};

struct Lane {
	Fiber fiber;
	uint3 index;
	Op op; /* this and the next five: the collective that it waits in */
	uint32_t mask;
	int operand, width;
	uint64_t value; /* or its call chain, in __activemask() */
	Where where;
	uint64_t result;
	uint64_t sleep_chain; /* where it last slept, for how long, and how many times in a row */
	unsigned sleep_ns, sleeps;
};

struct Block;

/* A live lane is in one of the other masks, or asleep in Grid::alarms. */
struct Warp {
	Block *block;
	uint32_t live;
	uint32_t runnable;
	uint32_t dozing;    /* called __nanosleep() in this step */
	uint32_t gathering; /* in __activemask() */
	uint32_t meeting;   /* in a collective */
	uint32_t barred;    /* in __syncthreads() */
	unsigned gather_steps;
	bool ready; /* in Grid::ready */
	Lane lanes[warpSize];
};

struct Block {
	uint3 index;
	unsigned live, barred, votes; /* counts of threads */
	std::vector<Warp> warps;
	std::map<const void *, std::shared_ptr<void>> shared;
};

class Grid
{
public:
	explicit Grid(const Launch &launch);
	~Grid();
	/* Runs the kernel to its end. Returns false if a lane trapped. */
	bool run();
	/* Called by the running lane, which goes on when it is next scheduled. */
	void suspend();
	/* The same, for a lane that waits in one of its warp's masks. */
	void block_in(uint32_t &mask);
	uint32_t lane_bit() const
	{
		return 1u << (lane - warp->lanes);
	}
	uint64_t random();
	/* True as often as the divergence option says. */
	bool diverges();
	/* Never empty. */
	uint32_t some_of(uint32_t mask);

	const Launch &launch;
	Warp *warp = nullptr;
	Lane *lane = nullptr; /* NULL between steps */
	unsigned budget = 0;  /* switch points that the lane may still pass */
	bool progressed = false, trapped = false;
	uint64_t now_ns; /* virtual */
	uint64_t switches = 0;
	uint64_t atomics = 0;
	uint64_t full_fences = 0;
	uint64_t light_fences = 0;

private:
	struct Alarm {
		uint64_t due_ns;
		Warp *warp;
		uint32_t mask;

		bool operator<(const Alarm &other) const
		{
			return due_ns > other.due_ns;
		}
	};

	void start_block(Block &block);
	void make_ready(Warp &w);
	void switch_from(Fiber &from);
	void step();
	void run_lanes(Warp &w);
	void put_to_sleep(Warp &w);
	void settle_block(Block &block);
	void advance_time();
	void advance_exact_time();
	void wake_sleepers();
	void share_cpu();

	Fiber home = fiber_of_thread();
	std::unique_ptr<PackedFibers> packed; /* if the lanes are too many for a mapping each */
	std::vector<Block> blocks; /* the resident ones; each is reused for a later index */
	uint64_t nblocks, next_block = 0;
	std::vector<Warp *> ready;
	std::priority_queue<Alarm> alarms;
	uint64_t random_state;
	uint32_t todo = 0; /* lanes that have yet to run in this step */
	unsigned first_lane = 0, step_budget = 0;
	uint64_t steps_since_alarm = 0, steps_in_round = 0, busy_wall_ns = 0;
};

/* The kernel that this thread runs. */
extern __thread Grid *running;

/* Completes the collectives that all their lanes have reached, and aborts on a deadlock. */
void settle_warp(Grid &grid, Warp &warp);
[[noreturn]] void report(const Grid &grid, const Warp &warp, const char *problem);
} // namespace simt

#endif
