/* Many leases, one at a time. */
#include "gpu/session/leases.h"

static int take_one(struct session *session, enum lease_kind kind, struct lease_want *want)
{
	if (kind == LEASE_WRITE)
		return session->ops->lease_reserve(session, want->source, want->off_bytes,
						   want->len_bytes, &want->lease);
	return session->ops->lease_take(session, want->source, kind != LEASE_WATCH, &want->lease);
}

int leases_take(struct session *session, enum lease_kind kind, struct lease_want *wants,
		size_t count)
{
	int err = 0;

	for (struct lease_want *want = wants; want < wants + count; want++) {
		bool shares = kind == LEASE_SNAPSHOT && want > wants && want[-1].lease &&
			      want[-1].source == want->source;

		want->lease = shares ? want[-1].lease : NULL;
		want->err = shares ? 0 : take_one(session, kind, want);
		if (shares)
			want->lease->nrefs++;
		err = err ?: want->err;
	}
	return err;
}

int leases_enter(struct session *session, struct lease_want *wants, size_t count)
{
	return leases_take(session, LEASE_SNAPSHOT, wants, count);
}

void leases_leave(struct lease_want *wants, size_t count)
{
	for (size_t i = 0; i < count; i++)
		lease_release(wants[i].lease);
}

bool lease_is_current(struct lease *watch, const struct source *source)
{
	return watch->session->ops->lease_enter(watch, source) &&
	       watch->session->ops->lease_leave(watch);
}

int leases_publish(struct session *session, struct lease_write *writes, size_t count)
{
	int err = 0;

	for (struct lease_write *write = writes; write < writes + count; write++) {
		size_t done = 0;

		write->err = write->lease
				     ? session->ops->lease_publish(write->lease, write->source,
								   &write->writes)
				     : source_pwrite(write->source, write->data, write->len_bytes,
						     write->off_bytes, &done);
		err = err ?: write->err;
	}
	return err;
}
