/* A channel is a set of queue pairs, some for each member, that one side owns: this process's
 * host threads, or the kernels of one CUDA context. */
#ifndef GPU_SESSION_CHANNEL_H
#define GPU_SESSION_CHANNEL_H

#include "driver/proto/signals.h"
#include "gpu/memory/memory.h"

struct gpu;

struct channel_shape {
	uint32_t nqueues; /* for each member */
	uint32_t depth;
	uint32_t nbuffers; /* for each queue */
	uint32_t buffer_blocks;
	bool rings_ssd; /* or else its signals */
	/* For kernels. */
	bool data_in_gpu; /* the CQs and the staging */
	bool sq_in_gpu;   /* the SQs and the PRP lists; then completions are followed by a flush */
};

struct channel_queue {
	uint32_t id;
	struct signals *signals;       /* NULL if it rings the SSD */
	uint32_t *cq_doorbell;         /* as the CPU reaches it */
	struct gnv_counters *counters; /* that the daemon reads; NULL if there is none */
};

struct channel {
	struct session *session;
	struct gpu *gpu; /* NULL for host threads */
	struct channel_shape shape;
	uint32_t nresets; /* the session's, before the queues were made */
	struct memory host_memory;
	struct memory gpu_memory;
	struct memory gpu_queues;
	uint64_t flush_iova;
	/* A word that kernels set at a timeout, of which the host would hear only at the put. */
	struct memory alarm;
	uint32_t *alarm_address; /* as they know it */

	uint32_t nqueues; /* made so far; member by member */
	struct channel_queue *handles;
	struct gnv_queue *queues; /* for kernels, only the first state of gpu_queues */

	atomic_bool failed;
	atomic_bool leaked;              /* tickets of views that are gone hold slots */
	atomic_uint nusers;              /* its views; changed under the session's gpu_lock */
	struct gnv_view_options options; /* of its views; the SSD may have granted less */
	LIST_ENTRY(channel) link;
};

/* With `gpu`, needs its context current. */
int channel_create(struct session *session, struct gpu *gpu, const struct channel_shape *shape,
		   struct channel **out);

/* Nothing may be able to ring it any more. NULL is allowed. */
void channel_destroy(struct channel *channel);

/* Fails the channel, and returns once no DMA of it can follow. */
void channel_stop(struct channel *channel);

/* The same for writes, which only read memory: a daemon that is stopped can do it later, since it
 * does so before it takes their leases back. */
void channel_abandon(struct channel *channel);

bool channel_was_reset(const struct channel *channel);
bool channel_is_usable(const struct channel *channel);

/* As the channel's owner reaches it, if the controller is a thread of this process; or NULL. */
const uint32_t *channel_pulse(const struct channel *channel, uint32_t index);

/* Describes the members as the channel's owner sees them. `nsid` is a lease's. */
void channel_members(const struct channel *channel, uint32_t nsid, struct gnv_member *members);

#endif
