/* The scheduler: which lanes run next, and how virtual time passes. */
#include "gpu/sim/grid.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <sched.h>

__thread uint3 threadIdx, blockIdx;
__thread dim3 blockDim, gridDim;

namespace simt
{
__thread Grid *running;

constexpr uint64_t ROUND_NS = 200; /* virtual time in which every ready warp takes a step */
constexpr unsigned MAX_BUDGET = 4;
constexpr unsigned EXACT_TIME_BUDGET = 64; /* such a run looks for no race, and switches cost */
constexpr unsigned EXACT_SLEEPS = 2;
/* A stretched sleep stays within __nanosleep()'s real limit if the kernel can see it. */
constexpr uint64_t MAX_VISIBLE_SLEEP_NS = 1000000, MAX_HIDDEN_SLEEP_NS = 1000000000;
constexpr uint64_t MAX_ROUNDS_AWAKE = 64;
constexpr uint64_t YIELD_AFTER_WALL_NS = 20000;

/* Virtual time goes on from one launch to the next, as a GPU's timer does. */
static std::atomic<uint64_t> last_visible_ns{ 1 };

/* Fibers whose lanes have ended. Never destroyed, since kernels may outlive main(). */
static std::mutex spare_lock;
static auto &spare_fibers = *new std::vector<Fiber>;

/* Not inlined: each call may be on another thread, so no thread-local address may be kept. */
__attribute__((noinline)) static void run_one_lane()
{
	Grid &grid = *running;

	grid.launch.call->run();
	grid.warp->live &= ~grid.lane_bit();
	grid.warp->runnable &= ~grid.lane_bit();
	grid.warp->block->live--;
	grid.progressed = true;
	grid.suspend();
}

static void run_lanes_forever()
{
	for (;;)
		run_one_lane();
}

static Fiber take_fiber()
{
	std::lock_guard<std::mutex> hold(spare_lock);

	if (spare_fibers.empty())
		return fiber_create(run_lanes_forever);
	Fiber fiber = spare_fibers.back();
	spare_fibers.pop_back();
	return fiber;
}

static uint64_t volume(dim3 size)
{
	return (uint64_t)size.x * size.y * size.z;
}

static uint3 coordinates(uint64_t n, dim3 size)
{
	return make_uint3(n % size.x, n / size.x % size.y, n / size.x / size.y);
}

Grid::Grid(const Launch &l)
    : launch(l), now_ns(last_visible_ns), nblocks(volume(l.config.grid)),
      random_state(l.options.seed)
{
	unsigned nthreads = volume(l.config.block);
	unsigned most_threads =
		std::max(l.options.resident_threads ?: MAX_RESIDENT_THREADS, nthreads);

	blocks.resize(std::min<uint64_t>(
		{ nblocks, std::max(l.options.resident_blocks, 1u), most_threads / nthreads }));
	if (blocks.size() * nthreads > MAX_RESIDENT_THREADS)
		packed = std::make_unique<PackedFibers>(blocks.size() * nthreads);
	for (Block &block : blocks) {
		block.warps.resize((nthreads + warpSize - 1) / warpSize);
		for (unsigned i = 0; i < nthreads; i++) {
			Warp &w = block.warps[i / warpSize];

			w.block = &block;
			w.lanes[i % warpSize].fiber =
				packed ? packed->take(run_lanes_forever) : take_fiber();
			w.lanes[i % warpSize].index = coordinates(i, l.config.block);
		}
	}
}

Grid::~Grid()
{
	std::lock_guard<std::mutex> hold(spare_lock);

	for (Block &block : blocks) {
		for (unsigned i = 0; !packed && i < volume(launch.config.block); i++) {
			const Warp &w = block.warps[i / warpSize];
			const Fiber &fiber = w.lanes[i % warpSize].fiber;

			if (w.live >> i % warpSize & 1) /* stopped in mid-kernel by a trap */
				fiber_destroy(fiber);
			else
				spare_fibers.push_back(fiber);
		}
	}
	if (launch.options.virtual_clock)
		last_visible_ns = std::max<uint64_t>(last_visible_ns, now_ns);
}

/* SplitMix64 */
uint64_t Grid::random()
{
	uint64_t z = random_state += 0x9e3779b97f4a7c15;

	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
	z = (z ^ z >> 27) * 0x94d049bb133111eb;
	return z ^ z >> 31;
}

bool Grid::diverges()
{
	return launch.options.divergence && random() % 100 < launch.options.divergence;
}

uint32_t Grid::some_of(uint32_t mask)
{
	for (;;) {
		uint64_t r = random();
		uint32_t a = r, b = r >> 32;
		const uint32_t choices[] = { a, a & b, a | b, 1u << a % warpSize };

		if (uint32_t some = mask & choices[random() % 4])
			return some;
	}
}

void Grid::make_ready(Warp &w)
{
	if (!w.ready)
		ready.push_back(&w);
	w.ready = true;
}

void Grid::start_block(Block &block)
{
	unsigned left = block.live = volume(launch.config.block);

	block.index = coordinates(next_block++, launch.config.grid);
	block.shared.clear();
	for (Warp &w : block.warps) {
		w.live = w.runnable = left >= warpSize ? ~0u : (1u << left) - 1;
		left -= __popc(w.live);
		for (Lane &l : w.lanes)
			l.sleep_chain = 0;
		make_ready(w);
	}
}

/* Goes straight to the step's next lane, and to the scheduler only after the last. */
void Grid::switch_from(Fiber &from)
{
	if (!todo || trapped) {
		lane = nullptr;
		fiber_switch(from, home);
		return;
	}
	int next = __builtin_ctz(todo >> first_lane ? todo >> first_lane << first_lane : todo);

	todo &= ~(1u << next);
	lane = &warp->lanes[next];
	threadIdx = lane->index;
	budget = step_budget;
	switches++;
	fiber_switch(from, lane->fiber);
}

void Grid::suspend()
{
	fiber_check_room(lane->fiber);
	switch_from(lane->fiber);
}

void Grid::block_in(uint32_t &mask)
{
	warp->runnable &= ~lane_bit();
	mask |= lane_bit();
	suspend();
}

void Grid::run_lanes(Warp &w)
{
	uint64_t r = random();

	todo = w.runnable;
	if (diverges()) {
		todo = some_of(todo);
		/* Now and then the others fall far behind, even while they hold a lock. */
		if (todo != w.runnable && random() % 8 == 0) {
			alarms.push(
				{ now_ns + (ROUND_NS << random() % 7), &w, w.runnable & ~todo });
			w.runnable = todo;
		}
	}
	for (int i : Lanes{ todo }) {
		for (int line = 0; line < 4; line++)
			__builtin_prefetch(static_cast<char *>(w.lanes[i].fiber.saved) + 64 * line);
	}
	first_lane = r % warpSize;
	step_budget = launch.options.exact_time ? EXACT_TIME_BUDGET : r / warpSize % MAX_BUDGET;
	warp = &w;
	blockIdx = w.block->index;
	switch_from(home);
}

/* A lane that keeps sleeping at one place is polling in vain, so each sleep there lasts twice as
 * long as the one before. Thousands that wait in line then cost little, beside the few that work.
 * Lanes that ask for the same time in the same step wake together. In exact time, a sleep is what
 * PTX promises: from nothing to twice what was asked. */
void Grid::put_to_sleep(Warp &w)
{
	uint64_t most_ns =
		launch.options.virtual_clock ? MAX_VISIBLE_SLEEP_NS : MAX_HIDDEN_SLEEP_NS;

	while (w.dozing) {
		unsigned asked_ns = w.lanes[*Lanes{ w.dozing }].sleep_ns,
			 sleeps = EXACT_SLEEPS + 24;
		uint32_t group = 0;

		for (int i : Lanes{ w.dozing }) {
			if (w.lanes[i].sleep_ns == asked_ns) {
				group |= 1u << i;
				sleeps = std::min(sleeps, w.lanes[i].sleeps);
			}
		}
		uint64_t ns = std::min<uint64_t>(
			most_ns, (asked_ns + 1ull)
					 << (std::max(sleeps, EXACT_SLEEPS) - EXACT_SLEEPS));

		ns = launch.options.exact_time
			     ? std::min(random() % (2 * uint64_t{ asked_ns } + 1), most_ns)
			     : ns + random() % ns;
		alarms.push({ now_ns + ns, &w, group });
		w.dozing &= ~group;
	}
}

void Grid::settle_block(Block &block)
{
	if (!block.live) {
		if (next_block < nblocks)
			start_block(block);
		return;
	}
	if (block.barred < block.live)
		return;
	for (Warp &w : block.warps) {
		for (int i : Lanes{ w.barred })
			w.lanes[i].result = block.votes;
		w.runnable = std::exchange(w.barred, 0);
		if (w.runnable)
			make_ready(w);
	}
	block.barred = block.votes = 0;
}

void Grid::step()
{
	size_t pick = random() % ready.size();
	Warp &w = *ready[pick];
	const uint32_t live = w.live, waiting = w.meeting | w.barred;

	run_lanes(w);
	if (trapped)
		return;
	put_to_sleep(w);
	if (w.gathering || w.live != live || (w.meeting | w.barred) != waiting)
		settle_warp(*this, w);
	if (!w.runnable) {
		w.ready = false;
		ready[pick] = ready.back();
		ready.pop_back();
	}
	settle_block(*w.block);
}

/* Every lane sleeps. If that has long been all they do, they wait for another thread. */
void Grid::share_cpu()
{
	uint64_t wall = wall_ns();

	if (std::exchange(progressed, false)) {
		busy_wall_ns = wall;
	} else if (wall - busy_wall_ns > YIELD_AFTER_WALL_NS) {
		sched_yield();
		busy_wall_ns = wall_ns();
	}
}

void Grid::advance_time()
{
	if (!ready.empty())
		now_ns += ROUND_NS / ready.size() + 1;
	if (alarms.empty())
		return;
	if (ready.empty() && !launch.options.virtual_clock)
		share_cpu();
	/* Skip ahead when all sleep, and when those awake may be spinning for a sleeper. */
	if (++steps_since_alarm > MAX_ROUNDS_AWAKE * ready.size())
		now_ns = std::max(now_ns, alarms.top().due_ns);
	wake_sleepers();
}

/* A round costs 1 ns, so that lanes that spin still see the sleepers wake. */
void Grid::advance_exact_time()
{
	if (++steps_in_round >= ready.size()) {
		steps_in_round = 0;
		now_ns++;
	}
	if (ready.empty() && !alarms.empty())
		now_ns = std::max(now_ns, alarms.top().due_ns);
	wake_sleepers();
}

void Grid::wake_sleepers()
{
	for (; !alarms.empty() && alarms.top().due_ns <= now_ns; alarms.pop()) {
		alarms.top().warp->runnable |= alarms.top().mask;
		make_ready(*alarms.top().warp);
		steps_since_alarm = 0;
	}
}

bool Grid::run()
{
	const simt_options &options = launch.options;
	const auto call = [&](void (*hook)(void *)) {
		if (hook)
			hook(options.hook_arg);
	};

	running = this;
	gridDim = launch.config.grid;
	blockDim = launch.config.block;
	for (Block &block : blocks)
		start_block(block);
	while (!ready.empty() && !trapped) {
		if (options.exact_time) { /* a lane that wakes must see what happened meanwhile */
			call(options.hook);
			step();
			advance_exact_time();
		} else {
			step();
			call(options.hook);
			advance_time();
		}
	}
	call(options.end_hook);
	running = nullptr;
	return !trapped;
}
} // namespace simt

uint64_t simt_now_ns(void)
{
	const simt::Grid *grid = simt::running;

	return grid && grid->launch.options.virtual_clock ? grid->now_ns : simt::wall_ns();
}
