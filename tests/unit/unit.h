/* What every unit test shares: the entry point, seeded randomness and scratch files. */
#ifndef TESTS_UNIT_UNIT_H
#define TESTS_UNIT_UNIT_H

#include <check.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each test program defines these: its name, and a function that adds its tests. */
extern const char unit_name[];
void unit_add_tests(TCase *tests);

/* SplitMix64. Any value of *state is a good seed. */
uint64_t unit_random(uint64_t *state);

/* Bytes that depend on their offset in a file, and on `salt`. */
void unit_pattern(void *buf, size_t len_bytes, uint64_t off_bytes, uint64_t salt);

/* A path in a folder under $TMPDIR (or /var/tmp) that is emptied before each test and removed
 * after the last. The string lasts until the test ends. */
const char *unit_path(const char *name);

/* Makes a scratch file that holds unit_pattern(), and returns its path. */
const char *unit_pattern_file(const char *name, uint64_t size_bytes, uint64_t salt);

#ifdef __cplusplus
}
#endif

#endif
