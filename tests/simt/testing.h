/* What the tests of the simulator and the test double share. */
#ifndef TESTS_SIMT_TESTING_H
#define TESTS_SIMT_TESTING_H

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "simt.h"
#include "simt_arch.h"
#include "tests/unit/unit.h"

#define OK(call) ck_assert_int_eq(call, 0)

/* For kernels: the launch fails, and with it the test. */
#define EXPECT(condition)                                                                          \
	do {                                                                                       \
		if (!(condition)) {                                                                \
			fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition);  \
			__trap();                                                                  \
		}                                                                                  \
	} while (0)

template <class T> T *managed_zeros(size_t count = 1)
{
	T *array;

	OK(cudaMallocManaged(&array, count * sizeof(T)));
	memset(array, 0, count * sizeof(T));
	return array;
}

inline void schedule(uint64_t seed, unsigned divergence, unsigned resident_blocks = 32)
{
	simt_options options = {};

	options.seed = seed;
	options.divergence = divergence;
	options.resident_blocks = resident_blocks;
	simt_set_options(&options);
}

/* Runs `body` in a child, which must die of `signal_number` after it prints `message`. */
template <class Body> void expect_death(int signal_number, const char *message, Body body)
{
	int log = open(unit_path("stderr"), O_RDWR | O_CREAT | O_TRUNC, 0600), status;
	char text[4096] = "";
	pid_t child = fork();

	if (child == 0) {
		const rlimit no_core = {};

		setrlimit(RLIMIT_CORE, &no_core);
		signal(SIGSEGV, SIG_DFL); /* not AddressSanitizer's handler */
		dup2(log, STDERR_FILENO);
		body();
		_exit(0);
	}
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_ge(pread(log, text, sizeof(text) - 1, 0), 0);
	close(log);
	ck_assert_msg(WIFSIGNALED(status) && WTERMSIG(status) == signal_number &&
			      strstr(text, message),
		      "wanted signal %d and \"%s\"; got status %#x and \"%s\"", signal_number,
		      message, status, text);
}

#endif
