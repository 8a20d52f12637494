/* A client's copy of a lease: the map of a range of a file at one moment. */
#ifndef GPU_SESSION_LEASE_H
#define GPU_SESSION_LEASE_H

#include "common/crypto/cipher.h"
#include "gpu/session/session.h"
#include "gpunvme/span.h"

/* A back end embeds it. */
struct lease {
	struct session *session;
	atomic_uint nrefs;
	uint64_t off_bytes; /* of the range that it covers */
	uint64_t end_bytes; /* UINT64_MAX if the range has the file's end */
	struct proto_lease_state *state;
	struct gnv_map map;            /* without members, which depend on who reads */
	uint32_t nsid;                 /* on a software controller */
	struct gnv_counters *counters; /* that the daemon reads; NULL if there is none */
	struct cipher_key *key;        /* the file's, if the client is to do the cipher; or NULL */
	bool key_is_lent;              /* by its cache */
	uint64_t ncrcs;
	/* Makes a range of map.crcs valid. NULL if it all is. */
	int (*load_crcs)(struct lease *lease, uint64_t first, uint64_t count);
	/* With that: has a range written into a memfd. After an error it may be written yet. */
	int (*fill_crcs)(struct lease *lease, uint64_t first, uint64_t count, int fd,
			 uint64_t off_bytes);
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

/* Host memory of up to this size is published sooner as bytes than through a write lease. */
#define LEASES_INLINE_BYTES PROTO_PIECE_BYTES

struct lease_want {
	const struct source *source;
	uint64_t off_bytes;
	uint64_t len_bytes; /* a read's may pass the end of the file, or UINT64_MAX */

	struct lease *lease; /* out: covers the whole range, and no more can be relied on */
	int err;             /* out: if not 0, there is no lease */
};

/* What the library's own callers of session_ops.take() add to a want. */
struct lease_hint {
	uint64_t from_bytes, to_bytes; /* how far a current lease may grow */
	const char *name;              /* of the file, if the source is a folder */
	uint64_t referenced_ino;       /* out: that file's, if the kernel may know the name; or 0 */
};

/* A range that was written through a lease, all of whose commands have completed; or else bytes in
 * host memory, at any alignment and at most LEASES_INLINE_BYTES of them. */
struct lease_write {
	const struct source *source;
	struct lease *lease; /* still to be released afterwards */
	struct lease_writes writes;
	const void *data;
	uint64_t off_bytes, len_bytes; /* of `data`; not empty */

	int err; /* out */
};

/* Sets a lease up as a namespace of a software controller, with one reference. */
static inline void lease_init(struct lease *lease, struct session *session, uint64_t size_bytes)
{
	*lease = (struct lease){
		.session = session,
		.nrefs = 1,
		.end_bytes = UINT64_MAX,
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

/* Releases one of many, and returns whether it was put. Call announce_puts() after the last. */
static inline bool lease_drop(struct lease *lease)
{
	bool is_last = lease && lease->nrefs-- == 1;

	if (is_last)
		lease->session->ops->lease_put(lease);
	return is_last;
}

static inline void lease_release(struct lease *lease)
{
	struct session *session = lease ? lease->session : NULL;

	if (lease_drop(lease))
		session->ops->announce_puts(session);
}

/* Even a want of no bytes needs the size there. */
static inline uint64_t lease_want_end(const struct lease_want *want)
{
	return want->off_bytes + gnv_min(want->len_bytes ? want->len_bytes : 1, ~want->off_bytes);
}

/* Adds a reference and a user: see struct proto_lease_state. A new lease has one of each. */
static inline void lease_share(struct lease *lease)
{
	lease->nrefs++;
	__atomic_fetch_add(&lease->state->nusers, 1, __ATOMIC_SEQ_CST);
}

static inline void lease_leave(struct lease *lease)
{
	__atomic_fetch_sub(&lease->state->nusers, 1, __ATOMIC_SEQ_CST);
}

static inline bool lease_is_stale(const struct lease *lease)
{
	return __atomic_load_n(&lease->state->stale, __ATOMIC_SEQ_CST);
}

#endif
