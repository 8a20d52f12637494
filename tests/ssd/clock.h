/* The server model's hardware, and the virtual clock by which one process drives it.
 *
 * If the emulated SSDs' folder has a file named SSD_CLOCK_FILE, it holds a struct ssd_clock. While
 * that clock runs, the clients' queues move only within ssd_clock_advance(), and at the rates
 * below. The driver's own queues are always served at once. See docs/performance.md. */
#ifndef TESTS_SSD_CLOCK_H
#define TESTS_SSD_CLOCK_H

#include <linux/futex.h>
#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util.h"
#include "gpunvme/nvme.h"

#define SSD_CLOCK_FILE "clock"

#define MODEL_LATENCY_NS (80 * NS_PER_US)
#define MODEL_SSD_IOPS 3e6
#define MODEL_SSD_BYTES_PER_S 14e9
#define MODEL_LINK_BYTES_PER_S (32e9 * 16 * 128 / 130 / 8) /* Gen5 x16, one way */
#define MODEL_PACKET_BYTES 256U                            /* the most in a packet's payload */
#define MODEL_PACKET_OVERHEAD_BYTES 24U                    /* its header, framing and CRC */

struct ssd_clock {
	uint32_t nasked, nanswered; /* futexes; the SSDs own the rest while they differ */
	uint32_t running;
	int32_t cpu; /* the driving thread's */
	uint64_t now_ns;
	/* Commands. The driving thread may reset them while none is out. */
	uint64_t nfetched, ncompleted, most_out;
	uint64_t nflushes; /* of the completed, those at LBA 0, which bring a kernel no data */
};

static inline uint64_t model_wire_bytes(uint64_t payload_bytes)
{
	return payload_bytes +
	       div_round_up(payload_bytes, MODEL_PACKET_BYTES) * MODEL_PACKET_OVERHEAD_BYTES;
}

/* How long a command keeps its SSD from starting another. */
static inline double model_ssd_s(uint64_t data_bytes)
{
	double transfer_s = (double)data_bytes / MODEL_SSD_BYTES_PER_S;

	return transfer_s > 1 / MODEL_SSD_IOPS ? transfer_s : 1 / MODEL_SSD_IOPS;
}

/* And the link. Its SQE, CQE and PRP list are all charged to the data's direction. */
static inline double model_link_s(uint64_t data_bytes)
{
	uint64_t npages = div_round_up(data_bytes, GNV_PAGE_BYTES);
	uint64_t list_bytes = npages > 2 ? (npages - 1) * sizeof(uint64_t) : 0;

	return (double)(model_wire_bytes(data_bytes) + model_wire_bytes(list_bytes) +
			model_wire_bytes(sizeof(struct gnv_sqe)) +
			model_wire_bytes(sizeof(struct gnv_cqe))) /
	       MODEL_LINK_BYTES_PER_S;
}

/* Commands a second: the lesser of the SSDs' limit and the link's. */
static inline double model_limit(unsigned nssds, uint64_t data_bytes)
{
	double ssds_s = model_ssd_s(data_bytes) / nssds, link_s = model_link_s(data_bytes);

	return 1 / (ssds_s > link_s ? ssds_s : link_s);
}

static inline void ssd_clock_signal(uint32_t *word, uint32_t value)
{
	__atomic_store_n(word, value, __ATOMIC_RELEASE); /* pairs with ssd_clock_await() */
	syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
}

static inline uint32_t ssd_clock_await(const uint32_t *word, uint32_t old)
{
	uint32_t value;

	while ((value = __atomic_load_n(word, __ATOMIC_ACQUIRE)) == old)
		syscall(SYS_futex, word, FUTEX_WAIT, old, NULL, NULL, 0);
	return value;
}

/* The two sides take turns, which is several times cheaper on one core than across two. */
static inline void ssd_clock_stay_on(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	sched_setaffinity(0, sizeof(set), &set);
}

/* Starts the clock if need be. On return the SSDs have fetched every command that was submitted,
 * as of `ns`, and completed those that are due. */
static inline void ssd_clock_advance(struct ssd_clock *clock, uint64_t ns)
{
	uint32_t turn = clock->nasked;

	if (!__atomic_exchange_n(&clock->running, 1, __ATOMIC_RELAXED)) {
		clock->cpu = sched_getcpu();
		ssd_clock_stay_on(clock->cpu);
	}
	clock->now_ns = ns;
	ssd_clock_signal(&clock->nasked, turn + 1);
	ssd_clock_await(&clock->nanswered, turn);
}

/* The SSDs go back to real time, and finish what they hold. */
static inline void ssd_clock_stop(struct ssd_clock *clock)
{
	__atomic_store_n(&clock->running, 0, __ATOMIC_RELAXED);
}

#endif
