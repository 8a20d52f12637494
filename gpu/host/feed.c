/* Walks a segment's buffers, and copies from them. */
#include "gpu/host/feed.h"

#include <string.h>

#include "common/util.h"

void feed_open(struct feed *feed, const struct host_terms *terms,
	       const struct host_segment *segment, size_t len_bytes)
{
	feed->terms = terms;
	feed->left_bytes = segment->skip_bytes + len_bytes;
	feed->ptr = segment->buf;
	feed->len_bytes = segment->iov ? 0 : feed->left_bytes;
	feed->identified = false;
	feed->next = segment->iov;
	feed_skip(feed, segment->skip_bytes);
}

void feed_skip(struct feed *feed, size_t len_bytes)
{
	while (len_bytes >= feed->len_bytes && feed->left_bytes > feed->len_bytes) {
		len_bytes -= feed->len_bytes;
		feed->left_bytes -= feed->len_bytes;
		feed->ptr = feed->next->iov_base;
		feed->len_bytes = MIN(feed->next->iov_len, feed->left_bytes);
		feed->identified = false;
		feed->next++;
	}
	feed->ptr += len_bytes;
	feed->len_bytes -= len_bytes;
	feed->left_bytes -= len_bytes;
}

int feed_identify(struct feed *feed)
{
	const struct host_terms *terms = feed->terms;
	int err;

	if (feed->identified)
		return 0;
	if (terms->target)
		feed->target = *terms->target;
	else if (terms->host_only)
		feed->target = buffers_identify_host(terms->session, feed->ptr);
	else
		feed->target = buffers_identify(terms->session, feed->ptr, feed->len_bytes);
	err = target_check(&feed->target, feed->len_bytes);
	feed->identified = !err;
	return err;
}

int feed_check(const struct host_terms *terms, const struct host_segment *segment,
	       struct target *first)
{
	struct feed feed;
	int err;

	feed_open(&feed, terms, segment, segment->len_bytes);
	err = feed_identify(&feed);
	*first = feed.target;
	while (!err && feed.left_bytes > feed.len_bytes) {
		feed_skip(&feed, feed.len_bytes);
		err = feed_identify(&feed);
	}
	return err;
}

size_t feed_count_small(const struct feed *feed, size_t large_bytes, size_t most)
{
	size_t count = feed->len_bytes;

	most = MIN(most, feed->left_bytes);
	for (const struct iovec *iov = feed->next; count < most && iov->iov_len < large_bytes;
	     iov++)
		count += iov->iov_len;
	return MIN(count, most);
}

static int download(const struct feed *feed, struct visit *visit, uint8_t *dst, size_t len_bytes)
{
	int err = visit->context ? 0 : visit_begin(visit, feed->target.context, feed->terms->order);

	visit->pending |= !err;
	return err
		       ?: CUDA(cuMemcpyDtoHAsync_v2, dst, (uintptr_t)feed->ptr, len_bytes,
			       visit->stream);
}

/* For a block that lies in the memory of two GPUs. */
static int download_aside(const struct feed *feed, uint8_t *dst, size_t len_bytes)
{
	struct visit visit = { 0 };
	int err = download(feed, &visit, dst, len_bytes) ?: visit_finish(&visit);

	visit_end(&visit);
	return err;
}

int feed_copy(struct feed *feed, struct visit *visit, uint8_t *dst, size_t len_bytes)
{
	for (size_t count; len_bytes; len_bytes -= count, dst += count) {
		int err = feed_identify(feed);

		if (err)
			return err;
		count = MIN(feed->len_bytes, len_bytes);
		if (!feed->target.context)
			memcpy(dst, feed->ptr, count);
		else if (visit->context && visit->context != feed->target.context)
			err = download_aside(feed, dst, count);
		else
			err = download(feed, visit, dst, count);
		if (err)
			return err;
		feed_skip(feed, count);
	}
	return 0;
}
