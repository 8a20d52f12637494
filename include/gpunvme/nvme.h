/* The NVMe entries that a queue pair carries. They are little-endian, like every CUDA host. */
#ifndef GPUNVME_NVME_H
#define GPUNVME_NVME_H

#include <assert.h>
#include <stdint.h>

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
#define GNV_STATUS_MASK 0x7ffU /* the code and its type, without the hints about retrying */

static_assert(sizeof(struct gnv_sqe) == 64, "an SQE is 64 bytes");
static_assert(sizeof(struct gnv_cqe) == 16, "a CQE is 16 bytes");

#endif
