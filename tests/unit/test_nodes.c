/* Placing by NUMA node, as far as a machine with one node can show it. */
#include <numaif.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/nodes.h"
#include "common/util.h"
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

START_TEST(a_thread_gains_no_cpu_and_never_loses_its_last)
{
	cpu_set_t one, now;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	ck_assert_int_eq(sched_setaffinity(0, sizeof(one), &one), 0);
	nodes_place_thread(pthread_self(), _i ? UINT64_MAX : nodes_only(63));
	ck_assert_int_eq(sched_getaffinity(0, sizeof(now), &now), 0);
	ck_assert(CPU_EQUAL(&one, &now));
}
END_TEST

const char unit_name[] = "NUMA nodes";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_disk_has_the_node_of_the_nearest_device_that_it_hangs_from);
	tcase_add_test(tests, memory_prefers_its_one_node_unless_the_user_has_a_policy);
	tcase_add_loop_test(tests, a_thread_gains_no_cpu_and_never_loses_its_last, 0, 2);
}
