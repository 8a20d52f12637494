/* What the host tells gnv_kernel_transfer(), which moves a stream call's bytes.
 *
 * The list's adjacent segments form runs, and each run is a file of a view. A run is cut into
 * pieces. Most lie in one segment; a seam is a block that several share. Lanes take parts
 * of pieces.
 *
 *	blocks    |      |      |      |      |      |
 *	segments    [------------A--][-B-][-----C------]
 *	pieces      [-----A-----][seam][seam][----C----]
 */
#ifndef GPU_CUDA_TRANSFER_H
#define GPU_CUDA_TRANSFER_H

#include "gpunvme/view.h"

/* What a kernel copies for itself is a multiple of this, and so aligned. */
#define TRANSFER_COPY_BYTES 16U

struct transfer_segment {
	uint8_t *buf;
	uint64_t off_bytes;
	uint64_t end_bytes;
};

struct transfer_piece {
	const struct gnv_file_state *run;
	const struct transfer_segment *segment; /* the first that it overlaps */
	uint64_t off_bytes;
	uint64_t end_bytes;
	uint64_t first_part;
	uint32_t phase_bytes; /* by which its first part is short */
	uint32_t file;        /* in the list */
};

struct transfer_range {
	uint64_t off_bytes;
	uint64_t end_bytes;
};

struct transfer {
	const struct transfer_piece *pieces;
	uint64_t npieces;
	uint64_t nparts; /* with 0 there is nothing to do */
	uint32_t part_bytes;
	uint32_t nlanes; /* of each warp, that take a part in a round */
	uint32_t writes;
	uint8_t *seams;   /* a block for each lane that takes a part */
	uint32_t *errors; /* for each file, its first errno */

	/* For a kernel that makes its own copies. They count from this struct's start. */
	struct transfer_range in;
	struct transfer_range keys; /* to be erased */
	struct transfer_range out;
};

enum transfer_step {
	TRANSFER_BEGIN = 1, /* a zeroed mailbox asks for nothing */
	TRANSFER_END,
	TRANSFER_LEFT, /* the kernel is done with the mailbox */
};

/* In pinned memory: a kernel asks for the host's next step, and waits for the answer. */
struct transfer_mailbox {
	uint32_t asked;
	uint32_t answered;
};

#endif
