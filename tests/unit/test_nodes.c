/* Placing by NUMA node, as far as a machine with one node can show it. */
#include <numa.h>
#include <numaif.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/nodes.h"
#include "common/util.h"
#include "tests/unit/no_uring.h"
#include "tests/unit/unit.h"

static void write_node(const char *name, const char *text)
{
	FILE *file = fopen(unit_path(name), "we");

	ck_assert(file && fputs(text, file) >= 0 && !fclose(file));
}

START_TEST(a_disk_has_the_node_of_the_nearest_device_that_it_hangs_from)
{
	const char *folders[] = { "bridge", "bridge/card", "bridge/card/disk" };

	for (size_t i = 0; i < ARRAY_SIZE(folders); i++)
		ck_assert_int_eq(mkdir(unit_path(folders[i]), 0700), 0);
	ck_assert_int_eq(symlink("bridge/card/disk", unit_path("259:0")), 0);
	ck_assert_uint_eq(nodes_of_sysfs("%s", unit_path("259:0")), 0);
	write_node("bridge/numa_node", "1\n");
	write_node("bridge/card/numa_node", "3\n");
	ck_assert_uint_eq(nodes_of_sysfs("%s", unit_path("259:0")), 1 << 3);
	write_node("bridge/card/numa_node", "-1\n");
	ck_assert_uint_eq(nodes_of_sysfs("%s", unit_path("259:0")), 0);
	ck_assert_uint_eq(nodes_of_sysfs("%s", unit_path("missing")), 0);
}
END_TEST

static int policy_after_placing(node_set nodes)
{
	void *page = mmap(NULL, MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int policy;

	nodes_place_memory(page, MIB, nodes);
	ck_assert_int_eq(get_mempolicy(&policy, NULL, 0, page, MPOL_F_ADDR), 0);
	return policy;
}

START_TEST(memory_prefers_its_one_node_unless_the_user_has_a_policy)
{
	const node_set first = nodes_only(0);

	ck_assert_int_eq(policy_after_placing(first), MPOL_PREFERRED);
	ck_assert_int_eq(policy_after_placing(first | nodes_only(1)), MPOL_DEFAULT);
	ck_assert_int_eq(policy_after_placing(0), MPOL_DEFAULT);
	ck_assert_int_eq(set_mempolicy(MPOL_INTERLEAVE, &first, 2), 0);
	ck_assert_int_eq(policy_after_placing(first), MPOL_DEFAULT);
}
END_TEST

/* A machine of two nodes with four CPUs each, and a thread on it. These hide the libraries' own. */
static cpu_set_t affinity;

int numa_node_to_cpus(int node, struct bitmask *mask)
{
	numa_bitmask_clearall(mask);
	for (unsigned i = 0; i < 4 && node < 2; i++)
		numa_bitmask_setbit(mask, 4 * (unsigned)node + i);
	return node < 2 ? 0 : -1;
}

int pthread_getaffinity_np(pthread_t th, size_t cpusetsize, cpu_set_t *cpuset)
{
	(void)th;
	memcpy(cpuset, &affinity, MIN(cpusetsize, sizeof(affinity)));
	return 0;
}

int pthread_setaffinity_np(pthread_t th, size_t cpusetsize, const cpu_set_t *cpuset)
{
	(void)th;
	memcpy(&affinity, cpuset, MIN(cpusetsize, sizeof(affinity)));
	return 0;
}

static uint8_t cpus_after_placing(uint8_t cpus, node_set nodes)
{
	memcpy(&affinity, &cpus, 1);
	nodes_place_thread(pthread_self(), nodes);
	memcpy(&cpus, &affinity, 1);
	return cpus;
}

START_TEST(a_thread_gets_the_cpus_of_its_nodes_unless_the_user_took_one_away)
{
	ck_assert_uint_eq(cpus_after_placing(0xff, nodes_only(1)), 0xf0);
	ck_assert_uint_eq(cpus_after_placing(0xff, nodes_only(0) | nodes_only(1)), 0xff);
	ck_assert_uint_eq(cpus_after_placing(0xff, nodes_only(63)), 0xff);
	ck_assert_uint_eq(cpus_after_placing(0xff, 0), 0xff);
	ck_assert_uint_eq(cpus_after_placing(0x1f, nodes_only(1)), 0x1f);
	ck_assert_uint_eq(cpus_after_placing(0x0f, nodes_only(1)), 0x0f);
}
END_TEST

START_TEST(a_container_that_forbids_placing_loses_nothing)
{
	ck_assert(forbid_call(SYS_mbind));
	ck_assert_int_eq(policy_after_placing(nodes_only(0)), MPOL_DEFAULT);
	ck_assert(forbid_call(SYS_get_mempolicy));
	ck_assert_uint_eq(cpus_after_placing(0xff, nodes_only(1)), 0xff);
}
END_TEST

const char unit_name[] = "NUMA nodes";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_disk_has_the_node_of_the_nearest_device_that_it_hangs_from);
	tcase_add_test(tests, memory_prefers_its_one_node_unless_the_user_has_a_policy);
	tcase_add_test(tests, a_thread_gets_the_cpus_of_its_nodes_unless_the_user_took_one_away);
	tcase_add_test(tests, a_container_that_forbids_placing_loses_nothing);
}
