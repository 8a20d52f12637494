/* A host call's stay in a CUDA context. It waits once for the default stream, and then works on a
 * non-blocking stream of its own, so that later kernels of the program's don't hold it up. */
#ifndef GPU_HOST_VISIT_H
#define GPU_HOST_VISIT_H

#include "gpu/cuda/cuda.h"

/* What a call must follow. Zeroed, it follows nothing. */
struct order {
	uint64_t since_ns;   /* the default stream's work up to then */
	uint32_t timeout_ms; /* from then, for a capture that makes the default stream unusable */
};

/* Zeroed, it is in no context. */
struct visit {
	cuda_context context; /* current, until visit_end() */
	cuda_stream stream;
	struct side_stream *owner;
};

/* Ends any visit that is under way, and begins one. */
int visit_begin(struct visit *visit, cuda_context context, struct order order);

/* Its stream must have no work left. */
void visit_end(struct visit *visit);

#endif
