/* Encrypted reads through the software controller, from a device that costs nothing. It prints
 * bytes a second.
 *
 *   null_device MOST_THREADS
 *
 * The device completes each request at once, and the checksum and the cipher take the ciphertext
 * from memory, where a real device would have put it. One submitter keeps one queue full. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/crypto/cipher.h"
#include "common/huge.h"
#include "common/perf_mark.h"
#include "driver/proto/signals.h"
#include "driver/soft/controller.h"
#include "gpunvme/nvme.h"
#include "tests/unit/unit.h"

#define FILE_BYTES (128 * MIB)
#define FILE_BLOCKS (FILE_BYTES / BLOCK_BYTES)
#define NCOMMANDS (GIB / BLOCK_BYTES / SOFT_MAX_BLOCKS)
#define DEPTH 17U

static const struct cipher_key key = { { 1, 2, 3 }, CIPHER_MAX_KEY_BYTES };
static uint8_t *stored, *delivered;
static uint32_t crcs[FILE_BLOCKS];
static alignas(GNV_PAGE_BYTES) uint64_t pages[FILE_BLOCKS];
static alignas(GNV_PAGE_BYTES) struct gnv_sqe sq[DEPTH];
static alignas(GNV_PAGE_BYTES) struct gnv_cqe cq[DEPTH];
static struct signals signals;

static void submit(struct block_dev *dev, struct block_req *req)
{
	(void)dev;
	block_complete(req, 0);
}

static void locate(struct soft_namespace *ns, struct soft_run *run)
{
	static const struct block_ops ops = { .submit = submit };
	static struct block_dev dev = { .ops = &ops, .mem_align = BLOCK_BYTES, .fd = -1 };

	(void)ns;
	run->dev = &dev;
}

static int decrypt(struct soft_namespace *ns, const struct soft_run *run, void *dst,
		   const void *src)
{
	struct cipher *cipher = cipher_start(&key, CIPHER_DECRYPT);
	uint64_t ngood = cipher_open(cipher, run->block, dst, stored + run->block * BLOCK_BYTES,
				     run->nblocks, crcs + run->block);

	(void)ns, (void)src;
	cipher_put(cipher);
	return ngood != run->nblocks;
}

static void make_file(void)
{
	struct cipher *cipher;
	struct diag diag;

	if (cipher_init(&diag))
		errx(1, "%s", diag.text);
	stored = huge_alloc(FILE_BYTES);
	delivered = huge_alloc(FILE_BYTES);
	if (!stored || !delivered)
		err(1, "memory");
	unit_pattern(stored, FILE_BYTES, 0, 0);
	memset(delivered, 1, FILE_BYTES);
	cipher = cipher_start(&key, CIPHER_ENCRYPT);
	if (cipher_seal(cipher, 0, stored, stored, FILE_BLOCKS, crcs))
		errx(1, "cannot encrypt");
	cipher_put(cipher);
	for (size_t i = 0; i < FILE_BLOCKS; i++)
		pages[i] = (uintptr_t)delivered + i * BLOCK_BYTES;
}

static void send_read(struct soft_controller *ctl, uint32_t nsent)
{
	uint32_t block = nsent * SOFT_MAX_BLOCKS % FILE_BLOCKS;

	sq[nsent % DEPTH] = (struct gnv_sqe){ .opcode = GNV_OP_READ,
					      .nsid = 1,
					      .prp1 = pages[block],
					      .prp2 = (uintptr_t)&pages[block + 1],
					      .cdw10 = block,
					      .cdw12 = SOFT_MAX_BLOCKS - 1 };
	gnv_store_release(&signals.sq_tail, (nsent + 1) % DEPTH);
	if (signals_watcher_asleep(&signals))
		eventfd_write(soft_wake_fd(ctl), 1);
}

static void await_read(uint32_t ndone)
{
	uint32_t phase = ndone / DEPTH % 2 ? 0 : GNV_CQE_PHASE, outcome;

	for (;;) {
		uint32_t seen = gnv_load_acquire(&signals.npostings);

		outcome = gnv_load_acquire(&cq[ndone % DEPTH].outcome);
		if ((outcome & GNV_CQE_PHASE) == phase)
			break;
		signals_sleep(&signals, seen, now_ns() + NS_PER_S);
	}
	if (outcome != phase)
		errx(1, "a read failed");
	gnv_store_release(&signals.cq_head, (ndone + 1) % DEPTH);
}

int main(int argc, char **argv)
{
	const struct soft_queue_spec spec = { (uintptr_t)sq, (uintptr_t)cq, (uintptr_t)&signals,
					      DEPTH };
	struct soft_namespace ns = { .size_bytes = FILE_BYTES,
				     .locate = locate,
				     .convert = decrypt };
	struct soft_controller *ctl;
	uint64_t elapsed_ns;

	if (argc != 2)
		errx(2, "usage: null_device MOST_THREADS");
	make_file();
	if (soft_create(SOFT_OWN_PROCESS, &ctl) || soft_attach(ctl, &ns) != 1 ||
	    soft_queue_create(ctl, &spec) < 0)
		errx(1, "cannot start the controller");
	soft_limit_threads(ctl, (unsigned)strtoul(argv[1], NULL, 10));
	perf_mark(true);
	elapsed_ns = -now_ns();
	for (uint32_t nsent = 0, ndone = 0; ndone < NCOMMANDS; await_read(ndone++))
		while (nsent < MIN(NCOMMANDS, ndone + DEPTH - 1))
			send_read(ctl, nsent++);
	elapsed_ns += now_ns();
	perf_mark(false);
	soft_destroy(ctl);
	unit_pattern(stored, FILE_BYTES, 0, 0);
	if (memcmp(stored, delivered, FILE_BYTES) != 0)
		errx(1, "wrong bytes");
	return printf("%.0f\n", (double)GIB * 1e9 / (double)elapsed_ns) < 0;
}
