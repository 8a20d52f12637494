/* What a test can set and count in the SIMT simulator and the CUDA test double.
 * None of these is a CUDA call: any thread may use them at any time.
 *
 * The environment sets these too (the default is in brackets):
 *   GNV_SIMT_SEED, GNV_SIMT_DIVERGENCE, GNV_SIMT_RESIDENT_BLOCKS: the options below [1, 0, 32]
 *   GNV_SIMT_REGISTERS: what each thread is taken to need, of a block's 65,536 [64]
 *   GNV_SIMT_DEVICES: 0 to 2 GPUs [1]
 *   GNV_SIMT_DRIVER_VERSION: what cuDriverGetVersion() reports [13030]
 *   GNV_SIMT_ATTRIBUTE_n: device attribute n, such as 88, pageable memory, or 118, write order [0]
 *   GNV_SIMT_FAIL_CALL, GNV_SIMT_FAIL_ERROR: as for simt_fail_call() [none, 999]
 *   GNV_SIMT_REFUSE_IOMEMORY: whether CU_MEMHOSTREGISTER_IOMEMORY fails [0]
 *   GNV_SIMT_BAR: files that stand for BAR1, such as a PCI resource2, with commas between; or
 *     `memfd`. It turns on RDMA and dma-bufs, each of which takes a file.
 *   GNV_SIMT_HIDE: whether to hide device memory from the CPU; slow without protection keys [1]
 *   GNV_SIMT_PORTABLE: whether to use swapcontext() and mprotect(), as off x86-64 [0]
 *   GNV_SIMT_KERNELS: a shared object with kernels. cuModuleLoadData() ignores its image, and the
 *     module holds each extern "C" kernel that simtcc.py compiled into that or the process. */
#ifndef SIMT_H
#define SIMT_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A launch keeps the options that were in force when it was enqueued. */
struct simt_options {
	uint64_t seed;
	unsigned divergence;      /* percent: how often the scheduler splits a warp */
	unsigned resident_blocks; /* the most blocks of a launch that run at once */
	bool virtual_clock;       /* gnv_now_ns() follows the schedule, not the wall */
	/* Called between scheduling steps, on the thread that runs the kernel. Like a PCIe peer, it
	 * can reach device memory, and must make no CUDA call. */
	void (*hook)(void *arg);
	void *hook_arg;
	void (*end_hook)(void *arg); /* the same, once the kernel has ended */
	/* With virtual_clock: only sleeps take time, and none is stretched. */
	bool exact_time;
	/* The most threads of a launch that run at once; 0 is 8,192. With more than that, each has
	 * a small stack and no guard. */
	unsigned resident_threads;
};

/* The options start as the environment's. Setting them restarts the seed's sequence. */
struct simt_options simt_get_options(void);
void simt_set_options(const struct simt_options *options);

struct simt_counters {
	uint64_t calls; /* of the driver API */
	uint64_t launches;
	uint64_t copies;
	uint64_t host_functions;
	uint64_t switches; /* to a lane, in the kernels that have ended */
	uint64_t atomics;  /* likewise, like the next two; each lane counts */
	uint64_t full_fences;
	uint64_t light_fences;  /* that only acquire and release */
	uint64_t allocations;   /* live: device, managed and pinned */
	uint64_t registrations; /* live */
	uint64_t streams;       /* live */
	uint64_t events;        /* live */
	uint64_t modules;       /* live */
	uint64_t retains;       /* live, of primary contexts */
};

struct simt_counters simt_get_counters(void);

/* Makes the nth driver call from now (1 is the next, 0 none) do nothing and return `error`. */
void simt_fail_call(uint64_t nth, int error);

/* While they are held, no copy or fill starts, on any stream. */
void simt_hold_copies(bool hold);

/* The clock of the kernel that this thread runs, in a lane or a hook; else CLOCK_MONOTONIC. */
uint64_t simt_now_ns(void);

#ifdef __cplusplus
}
#endif

#endif
