/* What happens within a warp: collectives, __activemask(), and reports of their misuse. */
#include <algorithm>

#include "gpu/sim/grid.h"

namespace simt
{
/* How long lanes in __activemask() wait for lanes of their warp that are still running. */
constexpr unsigned MAX_GATHER_STEPS = 32;
constexpr uint64_t UNDEFINED = 0xdeadbeefdeadbeef;

static const char *const op_names[] = {
	"__syncwarp",        "__ballot_sync",     "__any_sync",        "__all_sync",
	"__match_any_sync",  "__shfl_sync",       "__shfl_up_sync",    "__shfl_down_sync",
	"__shfl_xor_sync",   "__reduce_add_sync", "__reduce_and_sync", "__reduce_or_sync",
	"__reduce_xor_sync", "__reduce_min_sync", "__reduce_max_sync",
};

template <class Test> static uint32_t select(const Warp &warp, uint32_t among, Test test)
{
	uint32_t chosen = 0;

	for (int i : Lanes{ among })
		chosen |= (uint32_t)test(warp.lanes[i]) << i;
	return chosen;
}

static uint32_t same_collective(const Warp &warp, uint32_t among, const Lane &as)
{
	return select(warp, among,
		      [&](const Lane &l) { return l.op == as.op && l.mask == as.mask; });
}

static uint32_t same_value(const Warp &warp, uint32_t among, const Lane &as)
{
	return select(warp, among, [&](const Lane &l) { return l.value == as.value; });
}

void report(const Grid &grid, const Warp &warp, const char *problem)
{
	const uint3 &block = warp.block->index;

	for (uint32_t left = warp.meeting, group; left; left &= ~group) {
		const Lane &lane = warp.lanes[*Lanes{ left }];

		group = same_collective(warp, left, lane);
		fprintf(stderr, "%s:%d: lanes %08x wait in %s with mask %08x\n", lane.where.file,
			lane.where.line, group, op_names[(int)lane.op], lane.mask);
	}
	if (warp.barred) {
		const Where &where = warp.lanes[*Lanes{ warp.barred }].where;

		fprintf(stderr, "%s:%d: lanes %08x wait in __syncthreads\n", where.file, where.line,
			warp.barred);
	}
	die("%s, block (%u,%u,%u), warp %td, live lanes %08x: %s", grid.launch.name, block.x,
	    block.y, block.z, &warp - warp.block->warps.data(), warp.live, problem);
}

static int shuffle_source(const Lane &lane, int self)
{
	int first = self & -lane.width, last = first + lane.width - 1;
	int operand = lane.operand & (warpSize - 1);

	switch (lane.op) {
	case Op::shfl_up:
		return self - operand < first ? self : self - operand;
	case Op::shfl_down:
		return self + operand > last ? self : self + operand;
	case Op::shfl_xor:
		return (self ^ operand) > last ? self : self ^ operand;
	default:
		return first + (operand & (lane.width - 1));
	}
}

/* Reductions often shuffle from absent lanes and ignore the result. A broadcast never does. */
static void shuffle(const Grid &grid, Warp &warp, uint32_t group)
{
	for (int i : Lanes{ group }) {
		Lane &lane = warp.lanes[i];
		int source = shuffle_source(lane, i);
		bool present = group >> source & 1;

		if (!present && lane.op == Op::shfl)
			report(grid, warp, "__shfl_sync reads a lane that takes no part");
		lane.result = present ? warp.lanes[source].value : UNDEFINED;
	}
}

/* The values are 32-bit, extended by their own signedness. */
static int64_t reduce(Op op, int64_t a, int64_t b)
{
	switch (op) {
	case Op::reduce_and:
		return a & b;
	case Op::reduce_or:
		return a | b;
	case Op::reduce_xor:
		return a ^ b;
	case Op::reduce_min:
		return std::min(a, b);
	case Op::reduce_max:
		return std::max(a, b);
	default:
		return a + b;
	}
}

static uint64_t common_result(const Warp &warp, uint32_t group)
{
	const Lane &first = warp.lanes[*Lanes{ group }];
	uint64_t result = first.value;

	if (first.op >= Op::reduce_add) {
		for (int i : Lanes{ group & (group - 1) })
			result = reduce(first.op, result, warp.lanes[i].value);
		return result;
	}
	result = select(warp, group, [](const Lane &l) { return l.value != 0; });
	return first.op == Op::any ? result != 0 : first.op == Op::all ? result == group : result;
}

static void set_results(Warp &warp, uint32_t group, uint64_t result)
{
	for (int i : Lanes{ group })
		warp.lanes[i].result = result;
}

static void complete(const Grid &grid, Warp &warp, uint32_t group)
{
	Op op = warp.lanes[*Lanes{ group }].op;

	if (op == Op::match_any) {
		for (uint32_t left = group, peers; left; left &= ~peers) {
			peers = same_value(warp, left, warp.lanes[*Lanes{ left }]);
			set_results(warp, peers, peers);
		}
	} else if (op >= Op::shfl && op <= Op::shfl_xor) {
		shuffle(grid, warp, group);
	} else {
		set_results(warp, group, common_result(warp, group));
	}
	warp.meeting &= ~group;
	warp.runnable |= group;
}

/* Lanes that reached __activemask() by the same chain of calls are the ones converged there. */
static void gather(Grid &grid, Warp &warp)
{
	if (warp.runnable && ++warp.gather_steps < MAX_GATHER_STEPS && !grid.diverges())
		return;
	while (warp.gathering) {
		uint32_t group =
			same_value(warp, warp.gathering, warp.lanes[*Lanes{ warp.gathering }]);

		if (grid.diverges())
			group = grid.some_of(group);
		set_results(warp, group, group);
		warp.gathering &= ~group;
		warp.runnable |= group;
	}
	warp.gather_steps = 0;
}

void settle_warp(Grid &grid, Warp &warp)
{
	for (uint32_t left = warp.meeting, group; left; left &= ~group) {
		const Lane &lane = warp.lanes[*Lanes{ left }];
		uint32_t needed = lane.mask & warp.live;

		/* Most waits last many steps, and this spares a look at each of their lanes. */
		if (needed & ~warp.meeting) {
			group = left & -left;
			continue;
		}
		group = same_collective(warp, left & needed, lane);
		if (group == needed)
			complete(grid, warp, group);
	}
	if (warp.gathering)
		gather(grid, warp);
	/* No other warp can help: the barrier needs the lanes that wait in the collective. */
	if (warp.meeting && (warp.meeting | warp.barred) == warp.live)
		report(grid, warp, "deadlock: a mask names lanes that wait elsewhere");
}
} // namespace simt
