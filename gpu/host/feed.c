/* Walks a write's buffers, and copies from them. */
#include "gpu/host/feed.h"

#include <string.h>

#include "common/util.h"

int feed_open(struct feed *feed, const struct session *session, const struct iovec *iov,
	      size_t niov, struct target *targets, struct order order)
{
	int err = 0;

	*feed = (struct feed){ .iov = iov, .end = iov + niov, .targets = targets, .order = order };
	feed_skip(feed, 0);
	for (size_t i = 0; i < niov && !err; i++) {
		if (!iov[i].iov_len)
			continue;
		targets[i] = buffers_identify(session, iov[i].iov_base, iov[i].iov_len);
		err = target_check(&targets[i], iov[i].iov_len);
	}
	return err;
}

int feed_finish(struct feed *feed)
{
	bool pending = feed->pending;

	feed->pending = false;
	return pending ? CUDA(cuStreamSynchronize, feed->visit.stream) : 0;
}

void feed_close(struct feed *feed)
{
	if (feed->pending)
		CUDA_RESULT(cuStreamSynchronize, feed->visit.stream);
	visit_end(&feed->visit);
	feed->pending = false;
}

int feed_peek(struct feed *feed, uint8_t **ptr, uint64_t *len_bytes)
{
	feed->target = *feed->targets;
	*ptr = (uint8_t *)feed->iov->iov_base + feed->done_bytes;
	*len_bytes = feed->iov->iov_len - feed->done_bytes;
	if (feed->target.context && feed->target.context != feed->visit.context)
		return feed_finish(feed)
			       ?: visit_begin(&feed->visit, feed->target.context, feed->order);
	return 0;
}

void feed_skip(struct feed *feed, uint64_t len_bytes)
{
	feed->done_bytes += len_bytes;
	while (feed->iov < feed->end && feed->done_bytes >= feed->iov->iov_len) {
		feed->done_bytes -= feed->iov->iov_len;
		feed->iov++;
		feed->targets++;
	}
}

uint64_t feed_count_small(const struct feed *feed, uint64_t large_bytes, uint64_t most)
{
	uint64_t count = feed->iov->iov_len - feed->done_bytes;

	for (const struct iovec *iov = feed->iov + 1;
	     iov < feed->end && iov->iov_len < large_bytes && count < most; iov++)
		count += iov->iov_len;
	return MIN(count, most);
}

int feed_copy(struct feed *feed, uint8_t *dst, uint64_t len_bytes)
{
	for (uint64_t count; len_bytes; len_bytes -= count, dst += count) {
		uint8_t *ptr;
		int err = feed_peek(feed, &ptr, &count);

		if (err)
			return err;
		count = MIN(count, len_bytes);
		if (feed->target.context) {
			feed->pending = true;
			err = CUDA(cuMemcpyDtoHAsync_v2, dst, (uintptr_t)ptr, count,
				   feed->visit.stream);
		} else {
			memcpy(dst, ptr, count);
		}
		if (err)
			return err;
		feed_skip(feed, count);
	}
	return 0;
}
