/* Limits, reports and settings from the environment, for the simulator and the test double. */
#ifndef GPU_SIM_SUPPORT_H
#define GPU_SIM_SUPPORT_H

#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <unistd.h>

namespace simt
{
/* Two mappings a lane, so a few such launches fit under the default vm.max_map_count. */
constexpr unsigned MAX_RESIDENT_THREADS = 8192;
constexpr size_t MAX_SHARED_BYTES = 48 << 10;

[[noreturn]] __attribute__((format(printf, 1, 2))) inline void die(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("simt: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	abort();
}

inline uint64_t env_number(const char *name, uint64_t fallback, uint64_t most = UINT64_MAX)
{
	const char *text = getenv(name);
	char *end;

	if (!text || !*text)
		return fallback;
	errno = 0;
	uint64_t value = strtoull(text, &end, 10);
	if (errno || *end || *text == '-' || value > most)
		die("%s must be a number from 0 to %ju", name, (uintmax_t)most);
	return value;
}

/* Whether to do without what only some CPUs have, so that the fallbacks can be tested anywhere. */
inline bool portable()
{
	static const bool value = env_number("GNV_SIMT_PORTABLE", 0, 1);

	return value;
}

inline uint64_t wall_ns()
{
	timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

inline size_t page_bytes()
{
	return getpagesize();
}

inline uintptr_t round_up(uintptr_t value, size_t unit)
{
	return (value + unit - 1) / unit * unit;
}

struct Range {
	uintptr_t start;
	size_t size;

	bool holds(uintptr_t address, size_t len = 1) const
	{
		return address - start < size && len <= size - (address - start);
	}
};
} // namespace simt

#endif
