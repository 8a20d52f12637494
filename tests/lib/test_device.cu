/* The device calls beyond gnv_read(), on whichever path the environment leads to. They are one
 * program because each costs seconds to compile. */
#include "tests/lib/device_gather.cuh"
#include "tests/lib/device_guards.cuh"
#include "tests/lib/device_ranges.cuh"
#include "tests/lib/device_reads.cuh"
#include "tests/lib/device_writes.cuh"

const char unit_name[] = "device calls";

void unit_add_tests(TCase *tests)
{
	add_read_tests(tests);
	add_range_tests(tests);
	add_write_tests(tests);
	add_gather_tests(tests);
	add_guard_tests(tests);
}
