/* Tells a client why it is not served. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/resource.h>

#include "common/util.h"
#include "fs/clients/internal.h"

/* As much of protocol 1 as it takes to say no in it. */
#define V1_SHARED_BYTES 61341704U
#define V1_MEMBERS_OFF_BYTES 524296U

struct v1_hello {
	struct proto_greeting greeting;
	uint32_t unused;
	struct attach_token token;
	uint8_t rest[16];
};

struct v1_reply {
	int32_t err;
	uint32_t version;
	uint32_t is_ssd, nmembers, stripe_shift, dma_align;
	uint8_t rest[264];
	char text[1024];
};

static_assert(sizeof(struct v1_hello) == 48 && sizeof(struct v1_reply) == 1312, "as released");

int refusal_explain(int err, struct diag *diag)
{
	struct rlimit limit;

	if (err >= 0 || *diag->text)
		return err;
	if (err == -EMFILE && !getrlimit(RLIMIT_NOFILE, &limit))
		return diag_set(diag, err,
				"the volume's daemon has run out of descriptors (it may have %ju); "
				"end some of its clients, or restart it with a higher `ulimit -Hn`",
				(uintmax_t)limit.rlim_cur);
	if (err == -ENFILE)
		return diag_set(diag, err,
				"the system has run out of descriptors; raise fs.file-max");
	return err;
}

/* Closing a socket with a message unread would give the peer an error in place of the reply. */
void refusal_send(int sock, int err, const struct diag *why)
{
	struct proto_reply reply;

	memset(&reply, 0, sizeof(reply));
	reply.version = PROTO_VERSION;
	diag_format(&reply.text, "%s", why->text);
	reply.err = refusal_explain(err, &reply.text);
	shutdown(sock, SHUT_RD);
	recv(sock, NULL, 0, MSG_DONTWAIT);
	send(sock, &reply, sizeof(reply), MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* A library of protocol 1 answers a refused hello by going through the mount, where its views are
 * no snapshots, and reports no error. So its hello succeeds, and every request after that fails. */
static void refuse_v1(struct connection *conn, const struct diag *why)
{
	static const uint32_t member[] = { 0, 0, 512, 1024, 0 };
	struct v1_reply reply = { .version = PROTO_VERSION, .nmembers = 1, .dma_align = 4 };
	struct dma_region *shared = &conn->shared_region;
	struct v1_hello hello;
	struct proto_fds fds;
	struct grant grant;
	int err = proto_receive(conn->sock, &hello, sizeof(hello), &fds);

	proto_close_fds(&fds);
	if (err || tokens_redeem(conn->clients, &hello.token, &grant) ||
	    dma_create(shared, "gpunvme-refusal", V1_SHARED_BYTES))
		return;
	dma_keep_sparse(shared);
	memcpy(shared->ptr + V1_MEMBERS_OFF_BYTES, member, sizeof(member));
	memcpy(reply.text, why->text, MIN(strlen(why->text), sizeof(reply.text) - 1));
	fds = (struct proto_fds){ { shared->fd, shared->fd, conn->stale_fd }, 3 };
	err = proto_send(conn->sock, &reply, sizeof(reply), &fds);
	reply.err = -EPROTONOSUPPORT;
	/* clients_stop() ends this by shutting the socket down. */
	while (!err && recv(conn->sock, &hello, sizeof(hello), 0) > 0)
		err = proto_send(conn->sock, &reply, sizeof(reply), NULL);
}

bool refusal_of_version(struct connection *conn)
{
	struct proto_greeting greeting;
	struct diag why;

	if (recv(conn->sock, &greeting, sizeof(greeting), MSG_PEEK | MSG_DONTWAIT) !=
		    sizeof(greeting) ||
	    greeting.op != PROTO_HELLO || greeting.version == PROTO_VERSION)
		return false;
	proto_explain_mismatch(PROTO_VERSION, greeting.version, &why);
	if (greeting.version == 1)
		refuse_v1(conn, &why);
	else
		refusal_send(conn->sock, -EPROTONOSUPPORT, &why);
	return true;
}
