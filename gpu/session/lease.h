/* A client's copy of a lease: the map of a file at one moment. */
#ifndef GPU_SESSION_LEASE_H
#define GPU_SESSION_LEASE_H

#include "common/crypto/cipher.h"
#include "gpu/session/session.h"
#include "gpunvme/span.h"

/* A back end embeds it. */
struct lease {
	struct session *session;
	atomic_uint nrefs;
	struct gnv_map map;            /* without members, which depend on who reads */
	uint32_t nsid;                 /* on a software controller */
	struct gnv_counters *counters; /* that the daemon reads; NULL if there is none */
	struct cipher_key *key;        /* the file's, if the client is to do the cipher; or NULL */
	uint64_t ncrcs;
	/* Makes a range of map.crcs valid. NULL if it all is. */
	int (*load_crcs)(struct lease *lease, uint64_t first, uint64_t count);
	struct gnv_extent whole;
	struct gnv_span span; /* of a write lease */
};

/* What a write lease is to publish. Only the whole blocks of its range go through a queue. */
struct lease_writes {
	const uint32_t *written; /* a bit for each whole block, from the first; NULL for all */
	const uint32_t *crcs;    /* likewise, a word for each; only on the SSDs' own queues */
	const void *head;        /* the bytes before the first whole block, or NULL if unwritten */
	const void *tail;        /* and after the last; see struct gnv_span */
};

/* Sets a lease up as a namespace of a software controller, with one reference. */
static inline void lease_init(struct lease *lease, struct session *session, uint64_t size_bytes)
{
	*lease = (struct lease){
		.session = session,
		.nrefs = 1,
		.map = {
			.size_bytes = size_bytes,
			.extents = &lease->whole,
			.nextents = 1,
			.nmembers = session->hello.nmembers,
			.stripe_shift = session->hello.stripe_shift,
			.member_first_block = session->hello.member_first_block,
			.dma_align = session->hello.dma_align,
		},
		.whole = { .nblocks = (size_bytes + GNV_BLOCK_BYTES - 1) / GNV_BLOCK_BYTES },
	};
}

/* Makes that a write lease. */
static inline void lease_set_span(struct lease *lease, uint64_t off_bytes, uint64_t len_bytes)
{
	struct gnv_span span = gnv_span_of(off_bytes, len_bytes);

	lease->span = span;
	lease->whole = (struct gnv_extent){ span.first_block, span.first_block, span.nblocks, 0 };
}

static inline void lease_release(struct lease *lease)
{
	if (lease && lease->nrefs-- == 1)
		lease->session->ops->lease_put(lease);
}

#endif
