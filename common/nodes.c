/* Finds devices' NUMA nodes in sysfs, and places memory and threads by libnuma. */
#include "common/nodes.h"

#include <limits.h>
#include <numa.h>
#include <numaif.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SET_BITS (sizeof(node_set) * CHAR_BIT)

/* Returns whether the folder has a node's file. */
static bool read_node(const char *folder, node_set *out)
{
	char path[PATH_MAX + sizeof("/numa_node")], text[16];
	FILE *file;

	snprintf(path, sizeof(path), "%s/numa_node", folder);
	file = fopen(path, "re");
	if (!file)
		return false;
	if (fgets(text, sizeof(text), file))
		*out = nodes_only(strtol(text, NULL, 10));
	fclose(file);
	return true;
}

node_set nodes_of_sysfs(const char *format, ...)
{
	char name[PATH_MAX], folder[PATH_MAX], *slash;
	node_set nodes = 0;
	va_list args;

	va_start(args, format);
	vsnprintf(name, sizeof(name), format, args);
	va_end(args);
	if (!realpath(name, folder))
		return 0;
	while (!read_node(folder, &nodes) && (slash = strrchr(folder, '/')))
		*slash = '\0';
	return nodes;
}

/* The call also fails where a container forbids all of these. */
static bool may_place(node_set nodes)
{
	int policy;

	return nodes && !get_mempolicy(&policy, NULL, 0, NULL, 0) && policy == MPOL_DEFAULT;
}

void nodes_place_memory(void *ptr, size_t len_bytes, node_set nodes)
{
	/* The kernel takes one bit fewer than it is told. */
	if (!(nodes & (nodes - 1)) && may_place(nodes))
		mbind(ptr, len_bytes, MPOL_PREFERRED, &nodes, SET_BITS + 1, 0);
}

static cpu_set_t node_cpus[SET_BITS];

/* Once, since libnuma fills its own cache of these with no lock. */
static void find_cpus(void)
{
	for (unsigned node = 0; node < SET_BITS; node++) {
		struct bitmask *mask = numa_allocate_cpumask();

		if (!numa_node_to_cpus((int)node, mask))
			for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
				if (numa_bitmask_isbitset(mask, cpu))
					CPU_SET(cpu, &node_cpus[node]);
		numa_free_cpumask(mask);
	}
}

void nodes_place_thread(pthread_t thread, node_set nodes)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	cpu_set_t allowed, near;

	if (!may_place(nodes) || pthread_getaffinity_np(thread, sizeof(allowed), &allowed))
		return;
	pthread_once(&once, find_cpus);
	CPU_ZERO(&near);
	for (unsigned node = 0; node < SET_BITS; node++)
		if (nodes & nodes_only(node))
			CPU_OR(&near, &near, &node_cpus[node]);
	CPU_AND(&allowed, &allowed, &near);
	if (CPU_COUNT(&near) && CPU_EQUAL(&allowed, &near))
		pthread_setaffinity_np(thread, sizeof(near), &near);
}
