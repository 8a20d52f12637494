/* Runs one program's tests, each in a process of its own, and owns their scratch folder. */
#include "tests/unit/unit.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Only a hang should reach this: no test asserts on time. */
#define HANG_SECONDS 300
#define MAX_PATHS 256

static char scratch[PATH_MAX];
static char *paths[MAX_PATHS];
static int npaths;

const char *unit_path(const char *name)
{
	ck_assert_int_lt(npaths, MAX_PATHS);
	ck_assert_int_gt(asprintf(&paths[npaths], "%s/%s", scratch, name), 0);
	return paths[npaths++];
}

const char *unit_pattern_file(const char *name, uint64_t size_bytes, uint64_t salt)
{
	const char *path = unit_path(name);
	FILE *file = fopen(path, "we");
	char chunk[65536];

	ck_assert_ptr_nonnull(file);
	for (uint64_t off = 0; off < size_bytes; off += sizeof(chunk)) {
		size_t len = size_bytes - off < sizeof(chunk) ? size_bytes - off : sizeof(chunk);

		unit_pattern(chunk, len, off, salt);
		ck_assert_uint_eq(fwrite(chunk, 1, len, file), len);
	}
	ck_assert_int_eq(fclose(file), 0);
	return path;
}

static int remove_entry(const char *path, const struct stat *st, int type, struct FTW *where)
{
	(void)st;
	(void)type;
	return where->level ? remove(path) : 0;
}

static void empty_scratch(void)
{
	while (npaths)
		free(paths[--npaths]);
	nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

int main(void)
{
	const char *tmp = getenv("TMPDIR");
	Suite *suite;
	TCase *tests;
	SRunner *runner;
	int nfailed;

	snprintf(scratch, sizeof(scratch), "%s/gpunvme-test.XXXXXX", tmp ? tmp : "/var/tmp");
	if (!mkdtemp(scratch)) {
		perror(scratch);
		return 1;
	}
	suite = suite_create(unit_name);
	tests = tcase_create(unit_name);
	tcase_set_timeout(tests, HANG_SECONDS);
	tcase_add_checked_fixture(tests, empty_scratch, NULL);
	unit_add_tests(tests);
	suite_add_tcase(suite, tests);

	runner = srunner_create(suite);
	srunner_run_all(runner, CK_ENV);
	nfailed = srunner_ntests_failed(runner);
	srunner_free(runner);
	empty_scratch();
	rmdir(scratch);
	return nfailed != 0;
}
