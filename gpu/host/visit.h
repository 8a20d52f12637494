/* A host call's stay in a CUDA context. It waits once for the default stream, and then works on a
 * non-blocking stream of its own, so that later kernels of the program's don't hold it up. */
#ifndef GPU_HOST_VISIT_H
#define GPU_HOST_VISIT_H

#include "gpu/cuda/cuda.h"

struct passes;

/* What a call must follow. Zeroed, it follows nothing. */
struct order {
	uint64_t since_ns;   /* the default stream's work up to then */
	uint32_t timeout_ms; /* from then, for a capture that makes the default stream unusable */
};

/* Zeroed, it is in no context. */
struct visit {
	cuda_context context; /* current, until visit_end() */
	cuda_stream stream;
	bool pending; /* copies may be running on the stream */
	struct side_stream *owner;
};

/* Ends any visit that is under way, and begins one. */
int visit_begin(struct visit *visit, cuda_context context, struct order order);

/* Waits for the copies that are pending, if any. Ending does too, but reports nothing. */
int visit_finish(struct visit *visit);
void visit_end(struct visit *visit);

/* An empty list of passes, which is the visit's until it ends, and must be empty then. */
int visit_passes(struct visit *visit, struct passes **out);

/* A whole visit, for one copy to the context's memory. */
int visit_upload(cuda_context context, struct order order, void *dst, const void *src,
		 size_t len_bytes);

#endif
