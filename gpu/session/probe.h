/* Proofs that a route to the SSDs delivers: each reads every member's label through it, and checks
 * the bytes. A status of success proves nothing, since an IOMMU can drop DMA in silence.
 * All return -ENOTSUP for a route that does not deliver, with the likely fix. */
#ifndef GPU_SESSION_PROBE_H
#define GPU_SESSION_PROBE_H

struct channel;
struct gpu;
struct session;

/* Host threads, by the session's path, into host memory. */
int probe_host(struct session *session);

/* The same, into the GPU's memory. */
int probe_peer_dma(struct gpu *gpu);

/* A kernel, through its own queues. */
int probe_kernel(struct channel *channel);

#endif
