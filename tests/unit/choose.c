/* Lets GNV_TEST_ONLY choose tests by the start of their names, with spaces between; Check can
 * choose only whole cases. Link with --wrap=_tcase_add_test. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tests/unit/unit.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(_tcase_add_test) __real__tcase_add_test, __wrap__tcase_add_test;

static bool is_chosen(const char *name)
{
	const char *words = getenv("GNV_TEST_ONLY");

	for (size_t len; words && *(words += strspn(words, " \t\n")); words += len) {
		len = strcspn(words, " \t\n");
		if (!strncmp(name, words, len))
			return true;
	}
	return !words;
}

void __wrap__tcase_add_test(TCase *tests, const TTest *test, int signal, int status, int start,
			    int end)
{
	if (is_chosen(test->name))
		__real__tcase_add_test(tests, test, signal, status, start, end);
}
/* NOLINTEND(bugprone-reserved-identifier) */
