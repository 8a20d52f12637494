/* The lines in which host threads wait for slots and buffers. */
#include "common/util.h"
#include "gpu/session/line.h"
#include "tests/unit/unit.h"

#define NSLEEPERS 5

static struct line line;
static struct sleeper sleepers[NSLEEPERS];

static void fill_line(void)
{
	line_init(&line, 1);
	ck_assert(!line_join(&line, sleepers) && sleepers->served);
	for (int i = 0; i < NSLEEPERS; i++)
		ck_assert(line_join(&line, &sleepers[i]));
}

static void expect_woken_alone(int woken)
{
	for (int i = 0; i < NSLEEPERS; i++)
		ck_assert_int_eq(sleeper_sleep(&sleepers[i], 0), i == woken);
}

START_TEST(what_is_given_back_goes_to_the_longest_waiter_and_wakes_no_other)
{
	fill_line();
	for (int i = 0; i < NSLEEPERS; i++) {
		line_give(&line);
		ck_assert(!line_try(&line, 0));
		expect_woken_alone(i);
		ck_assert(sleepers[i].served);
	}
	line_give(&line);
	ck_assert(!line_try(&line, 1) && line_try(&line, 0) && !line_try(&line, 0));
}
END_TEST

START_TEST(one_who_gives_up_passes_on_what_it_was_just_given)
{
	fill_line();
	line_leave(&line, &sleepers[1]);
	line_give(&line);
	line_leave(&line, &sleepers[0]);
	expect_woken_alone(2);
}
END_TEST

START_TEST(closing_wakes_all_with_nothing)
{
	fill_line();
	line_close(&line);
	for (int i = 0; i < NSLEEPERS; i++)
		ck_assert(sleeper_sleep(&sleepers[i], 0) && !sleepers[i].served);
	ck_assert(!line_join(&line, sleepers) && !sleepers->served);
}
END_TEST

static atomic_int nholders, nexcesses;

/* Every third wait is given up at once. */
static void *contend(void *unused)
{
	for (int i = 0; i < 2000; i++) {
		struct sleeper self;

		if (line_join(&line, &self) && !sleeper_sleep(&self, i % 3 ? UINT64_MAX : 0)) {
			line_leave(&line, &self);
			continue;
		}
		nexcesses += ++nholders > 2;
		if (i % 16 == 0)
			sleep_ns(1);
		nholders--;
		line_give(&line);
	}
	return unused;
}

START_TEST(threads_never_hold_more_than_there_is_and_lose_none)
{
	pthread_t threads[8];

	line_init(&line, 2);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ck_assert_int_eq(pthread_create(&threads[i], NULL, contend, NULL), 0);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	ck_assert_int_eq(nexcesses, 0);
	ck_assert(line_try(&line, 0) && line_try(&line, 0) && !line_try(&line, 0));
}
END_TEST

const char unit_name[] = "lines";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, what_is_given_back_goes_to_the_longest_waiter_and_wakes_no_other);
	tcase_add_test(tests, one_who_gives_up_passes_on_what_it_was_just_given);
	tcase_add_test(tests, closing_wakes_all_with_nothing);
	tcase_add_test(tests, threads_never_hold_more_than_there_is_and_lose_none);
}
