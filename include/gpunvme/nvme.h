/* The NVMe entries that a queue pair carries, and when a failed command is sent again. The entries
 * are little-endian, like every CUDA host. */
#ifndef GPUNVME_NVME_H
#define GPUNVME_NVME_H

#include "arch.h"

#define GNV_BLOCK_BYTES 4096U /* a file block */
#define GNV_PAGE_BYTES 4096U  /* the controller's memory page, which one PRP entry names */

enum {
	GNV_OP_FLUSH = 0x00,
	GNV_OP_WRITE = 0x01,
	GNV_OP_READ = 0x02,
};

/* Aligned so that a GPU writes it in four stores. */
struct __attribute__((aligned(16))) gnv_sqe {
	uint8_t opcode;
	uint8_t flags;
	uint16_t cid;
	uint32_t nsid;
	uint64_t reserved;
	uint64_t metadata;
	uint64_t prp1;
	uint64_t prp2;
	uint32_t cdw10; /* read and write: the first LBA, low half */
	uint32_t cdw11; /* and high half */
	uint32_t cdw12; /* the count of LBAs less one, in the low 16 bits */
	uint32_t cdw13;
	uint32_t cdw14;
	uint32_t cdw15;
};

struct gnv_cqe {
	uint32_t result;
	uint32_t reserved;
	uint16_t sq_head;
	uint16_t sq_id;
	uint32_t outcome; /* CID, phase and status, in one word so that one load gets them all */
};

#define GNV_CQE_CID_MASK 0xffffU
#define GNV_CQE_PHASE (1U << 16)
#define GNV_CQE_STATUS_SHIFT 17
#define GNV_STATUS_MASK 0x7ffU     /* the code and its type, without the hints about retrying */
#define GNV_STATUS_CRD_SHIFT 11    /* 2 bits: if not 0, which of the controller's delays to keep */
#define GNV_STATUS_DNR 0x4000U     /* do not retry */
#define GNV_STATUS_NO_SPACE 0x81U  /* "capacity exceeded" */
#define GNV_STATUS_NOT_READY 0x82U /* "namespace not ready" */

static_assert(sizeof(struct gnv_sqe) == 64, "an SQE is 64 bytes");
static_assert(sizeof(struct gnv_cqe) == 16, "a CQE is 16 bytes");

#define GNV_MAX_RETRIES 5U
#define GNV_RETRY_UNIT_MS 100U
#define GNV_RETRY_COUNT_BITS 3
#define GNV_NO_RETRY 0xffffffffU

/* How long to wait before sending again a command that ended with `status`, or GNV_NO_RETRY.
 *
 * As in Linux, a failure without DNR is retried five times, after the delay that its CRD picks from
 * `crdt`: the controller's three CRDT fields. "Namespace not ready" uses up none of the five, and
 * is retried until its delays add up to the caller's timeout. No delay is over half of that
 * timeout, so a thread that waits for this command's slot sees progress in time.
 *
 * *retries starts at 0 for each command. It holds the count, and above that the units waited. */
GNV_INLINE uint32_t gnv_retry_delay_ms(uint32_t status, const uint16_t *crdt, uint32_t timeout_ms,
				       uint32_t *retries)
{
	uint32_t crd = status >> GNV_STATUS_CRD_SHIFT & 3;
	uint32_t units = crd ? crdt[crd - 1] : 0, most_ms = timeout_ms / 2;

	if (!(status & GNV_STATUS_MASK) || status & GNV_STATUS_DNR)
		return GNV_NO_RETRY;
	if ((status & GNV_STATUS_MASK) == GNV_STATUS_NOT_READY) {
		if ((*retries >> GNV_RETRY_COUNT_BITS) * GNV_RETRY_UNIT_MS >= timeout_ms)
			return GNV_NO_RETRY;
		units = (uint32_t)gnv_min(units, most_ms / GNV_RETRY_UNIT_MS);
		units += !units;
		*retries += units << GNV_RETRY_COUNT_BITS;
	} else if (*retries % (1U << GNV_RETRY_COUNT_BITS) < GNV_MAX_RETRIES) {
		++*retries;
	} else {
		return GNV_NO_RETRY;
	}
	return (uint32_t)gnv_min(units * GNV_RETRY_UNIT_MS, most_ms);
}

#endif
