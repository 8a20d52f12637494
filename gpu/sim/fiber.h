/* Fibers: stacks, and switching between them. */
#ifndef GPU_SIM_FIBER_H
#define GPU_SIM_FIBER_H

#include "gpu/sim/support.h"

namespace simt
{
/* A suspended fiber's state is on its stack, so this may be copied, and resumed by any thread. */
struct Fiber {
	void *saved;
	Range stack;
};

/* The calling thread's own stack, to switch back to. */
Fiber fiber_of_thread();
/* The first switch to the fiber calls `entry`, which must never return. */
Fiber fiber_create(void (*entry)());
void fiber_destroy(const Fiber &fiber);

/* Fibers with small stacks and no guards, in one mapping, for as many lanes as a real GPU has. */
class PackedFibers
{
public:
	explicit PackedFibers(size_t count);
	~PackedFibers();
	Fiber take(void (*entry)());

private:
	Range memory;
	size_t ntaken = 0;
};

/* Aborts if the running fiber has all but used its stack up. */
void fiber_check_room(const Fiber &running);
void fiber_switch(Fiber &from, const Fiber &to);
/* A hash of the return addresses on the running fiber's stack. Needs frame pointers. */
uint64_t fiber_call_chain(const Fiber &running);
} // namespace simt

#endif
