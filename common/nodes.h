/* Keeps memory and threads near a device, on a machine with several NUMA nodes.
 *
 * Placing is advice, so nothing here fails. A thread that has a memory policy of its own, as under
 * numactl, places nothing. */
#ifndef COMMON_NODES_H
#define COMMON_NODES_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t node_set; /* a bit for each node; 0 for anywhere */

static inline node_set nodes_only(long node)
{
	return node >= 0 && node < 64 ? UINT64_C(1) << node : 0;
}

/* The node of a device's folder in sysfs, or of the nearest device that it hangs from. */
__attribute__((format(printf, 1, 2))) node_set nodes_of_sysfs(const char *format, ...);

/* For whole pages that are yet to be touched. A full node passes them on. With several nodes,
 * none is better than that of the thread that touches them. */
void nodes_place_memory(void *ptr, size_t len_bytes, node_set nodes);

/* Confines a thread, and so those that it starts, to the CPUs of `nodes`. A thread that lacks any
 * of those has been placed by its user, and stays as it is: the overlap could be a single CPU. */
void nodes_place_thread(pthread_t thread, node_set nodes);

#endif
