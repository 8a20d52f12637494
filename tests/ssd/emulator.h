/* The software controller as a whole SSD: registers, an admin queue, a medium, and faults. */
#ifndef TESTS_SSD_EMULATOR_H
#define TESTS_SSD_EMULATOR_H

#include <nvme/types.h>
#include <pthread.h>
#include <sys/queue.h>

#include "driver/nvme/bus.h"
#include "driver/soft/prp.h"
#include "driver/soft/ring.h"
#include "tests/ssd/control.h"

#define FIRST_CLIENT_QUEUE 2U
#define STATUS_SPECIFIC(code) (NVME_SCT_CMD_SPECIFIC << NVME_SCT_SHIFT | (code))
#define STATUS_MEDIA(code) (NVME_SCT_MEDIA << NVME_SCT_SHIFT | (code))

/* In both, a ring of depth 0 does not exist. */
struct emulator_sq {
	struct ring_sq ring;
	uint64_t iova;
	uint16_t cq_id;
};

struct emulator_cq {
	struct ring_cq ring;
	uint64_t iova;
	bool interrupts;
};

struct emulator_command {
	TAILQ_ENTRY(emulator_command) link;
	struct gnv_sqe sqe;
	uint16_t sq_id;
	uint64_t fetched_ns;
	uint64_t ready_ps; /* on the virtual clock: when only the link is left to wait for */
	bool has_run;      /* and waits for room in its CQ */
	uint16_t status;
	uint32_t result;
	struct prp_span *spans; /* NULL until its PRPs have been read */
	unsigned nspans;
};

TAILQ_HEAD(emulator_commands, emulator_command);

struct emulator {
	struct nvme_bus bus;
	LIST_ENTRY(emulator) link;
	struct ssd_control *control;
	int bar_fd;
	int image_fd;
	uint64_t image_bytes;
	uint32_t nqueues;
	pthread_t thread;
	bool has_thread;
	bool stopping;
	uint64_t nshuffles;
	uint64_t rests_until_ns;
	uint64_t disabled_ns;
	struct emulator_commands commands;
	struct emulator_commands timed; /* those that wait on the virtual clock, oldest first */
	uint64_t busy_until_ps;         /* with the last of them */
	struct emulator_sq sqs[SSD_MAX_QUEUES + 1];
	struct emulator_cq cqs[SSD_MAX_QUEUES + 1];
};

/* What a process's SSDs share. `lock` guards this and every emulator, and all that follows needs
 * it held. */
extern struct emulator_machine {
	pthread_mutex_t lock;
	struct soft_iommu iommu;
	uint64_t mapped_bytes;
	LIST_HEAD(, emulator) ssds; /* newest first */
} emulator_machine;

/* registers.c */
void emulator_power_on(struct emulator *ssd);
uint32_t emulator_read(struct emulator *ssd, uint32_t reg);
void emulator_write(struct emulator *ssd, uint32_t reg, uint32_t value);
bool emulator_is_running(struct emulator *ssd);

/* queues.c */
void emulator_add_cq(struct emulator *ssd, uint16_t id, uint64_t iova, uint32_t depth,
		     bool interrupts);
void emulator_add_sq(struct emulator *ssd, uint16_t id, uint64_t iova, uint32_t depth,
		     uint16_t cq_id);
/* Its commands end without a completion. */
void emulator_remove_sq(struct emulator *ssd, uint16_t id);
bool emulator_is_faulty(const struct emulator *ssd, uint16_t sq_id);
/* Takes one from a counter that is not 0. Returns what it was. */
uint64_t emulator_count_down(_Atomic uint64_t *counter);
/* One round of fetching, running and posting. Returns whether anything happened. */
bool emulator_step(struct emulator *ssd);
/* Moves a queue's next command, if it has one, to the end of `list`. */
struct emulator_command *emulator_fetch(struct emulator *ssd, uint16_t id,
					struct emulator_commands *list);
/* Runs a command of `list`, unless it has run. False if it must wait for room in its CQ. */
bool emulator_complete(struct emulator *ssd, struct emulator_commands *list,
		       struct emulator_command *command);

/* clock.c. The first serves the folder's virtual clock, if it has one, and returns 0 or -errno. */
int emulator_clock_start(void);
bool emulator_clock_is_running(void);

/* admin.c and io.c. Each returns an NVMe status. */
uint16_t emulator_run_admin(struct emulator *ssd, struct emulator_command *command);
uint16_t emulator_run_io(struct emulator *ssd, struct emulator_command *command);
/* Checks an I/O command and reads its PRPs, unless that was done. */
uint16_t emulator_prepare_io(struct emulator *ssd, struct emulator_command *command);
uint64_t emulator_data_bytes(const struct emulator *ssd, const struct gnv_sqe *sqe);

#endif
