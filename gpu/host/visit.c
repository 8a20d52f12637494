/* Keeps, for each context, its spare streams and when its default stream was last waited for. */
#include "gpu/host/visit.h"

#include <errno.h>
#include <stdlib.h>

#include "common/util.h"
#include "gpu/error.h"
#include "gpu/host/passes.h"

struct side_stream {
	cuda_stream stream;
	struct memory witness; /* ends when the stream does, with a reset of their context */
	struct passes *passes; /* or NULL, until one is needed */
	struct place *place;
	SLIST_ENTRY(side_stream) link;
};

/* Never freed. A later context with the same handle takes it over. */
struct place {
	cuda_context context;
	pthread_mutex_t wait_lock;  /* held while waiting, so that calls share one wait */
	_Atomic uint64_t waited_ns; /* the default stream's work from before then has ended */
	SLIST_HEAD(, side_stream) spare;
	SLIST_ENTRY(place) link;
};

/* Guards both kinds of list. The child of a fork can't use CUDA, and so never gets here. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static SLIST_HEAD(, place) places;

static struct place *find_place(cuda_context context)
{
	struct place *place;

	pthread_mutex_lock(&lock);
	SLIST_FOREACH(place, &places, link)
		if (place->context == context)
			break;
	if (!place && (place = calloc(1, sizeof(*place)))) {
		place->context = context;
		pthread_mutex_init(&place->wait_lock, NULL);
		SLIST_INSERT_HEAD(&places, place, link);
	}
	pthread_mutex_unlock(&lock);
	return place;
}

/* The legacy stream waits for every blocking one. A wait serves all the calls that had begun before
 * it, such as the entries of a batch, or the steps of a long write. */
static int follow_default_stream(struct place *place, struct order order)
{
	uint64_t deadline_ns = order.since_ns + order.timeout_ms * NS_PER_MS;
	int err;

	if (!order.since_ns || place->waited_ns > order.since_ns)
		return 0;
	/* Not only under the lock, or a call would be held to another's deadline. */
	err = cuda_await_usable(CUDA_LEGACY_STREAM, deadline_ns);
	if (err)
		return err;
	pthread_mutex_lock(&place->wait_lock);
	if (place->waited_ns <= order.since_ns) {
		uint64_t time_ns = now_ns();

		err = cuda_wait(CUDA_LEGACY_STREAM, deadline_ns);
		if (!err)
			place->waited_ns = time_ns;
	}
	pthread_mutex_unlock(&place->wait_lock);
	return err;
}

static struct side_stream *take_spare(struct place *place)
{
	for (;;) {
		struct side_stream *side;

		pthread_mutex_lock(&lock);
		side = SLIST_FIRST(&place->spare);
		if (side)
			SLIST_REMOVE_HEAD(&place->spare, link);
		pthread_mutex_unlock(&lock);
		if (!side || memory_is_intact(&side->witness))
			return side;
		passes_destroy(side->passes);
		free(side);
	}
}

static int take_stream(struct place *place, struct side_stream **out)
{
	struct side_stream *side = *out = take_spare(place);
	int err;

	if (side)
		return 0;
	side = calloc(1, sizeof(*side));
	if (!side)
		return fail_errno(-ENOMEM, "cannot make a CUDA stream");
	side->place = place;
	err = memory_device_create(&side->witness, 1, false)
		      ?: CUDA(cuStreamCreate, &side->stream, CUDA_NON_BLOCKING);
	if (err) {
		memory_destroy(&side->witness);
		free(side);
		return err;
	}
	*out = side;
	return 0;
}

int visit_begin(struct visit *visit, cuda_context context, struct order order)
{
	struct place *place = find_place(context);
	struct side_stream *side;
	int err;

	visit_end(visit);
	err = place ? cuda_enter(context) : fail_errno(-ENOMEM, "cannot make a CUDA stream");
	if (err)
		return err;
	err = follow_default_stream(place, order) ?: take_stream(place, &side);
	if (err)
		cuda_leave();
	else
		*visit = (struct visit){ context, side->stream, false, side };
	return err;
}

int visit_finish(struct visit *visit)
{
	bool pending = visit->pending;

	visit->pending = false;
	return pending ? CUDA(cuStreamSynchronize, visit->stream) : 0;
}

int visit_passes(struct visit *visit, struct passes **out)
{
	int err = visit->owner->passes ? 0 : passes_create(&visit->owner->passes);

	*out = visit->owner->passes;
	return err;
}

int visit_upload(cuda_context context, struct order order, void *dst, const void *src,
		 size_t len_bytes)
{
	struct visit visit = { 0 };
	int err = visit_begin(&visit, context, order);

	err = err ?: CUDA(cuMemcpyHtoDAsync_v2, (uintptr_t)dst, src, len_bytes, visit.stream);
	err = err ?: CUDA(cuStreamSynchronize, visit.stream);
	visit_end(&visit);
	return err;
}

void visit_end(struct visit *visit)
{
	if (!visit->context)
		return;
	if (visit->pending)
		CUDA_RESULT(cuStreamSynchronize, visit->stream);
	pthread_mutex_lock(&lock);
	SLIST_INSERT_HEAD(&visit->owner->place->spare, visit->owner, link);
	pthread_mutex_unlock(&lock);
	cuda_leave();
	*visit = (struct visit){ 0 };
}
