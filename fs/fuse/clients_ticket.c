/* One-time tokens that stand for an open file. */
#include <errno.h>
#include <sodium.h>
#include <string.h>

#include "fs/fuse/clients_internal.h"

int tickets_init(struct tickets *tickets)
{
	pthread_mutex_init(&tickets->lock, NULL);
	return sodium_init() < 0 ? -EIO : 0;
}

/* A token's first two bytes say where it is kept. The rest are its secret. */
static uint32_t token_index(const struct ticket_token *token)
{
	return (token->bytes[0] | (uint32_t)token->bytes[1] << 8) % TICKETS;
}

void clients_issue_ticket(struct clients *clients, uint64_t ino, int oflags, struct ticket *out)
{
	struct tickets *tickets = &clients->tickets;
	uint32_t index;

	*out = (struct ticket){ .magic = TICKET_MAGIC, .writers_index = ino % PROTO_WRITERS };
	memcpy(out->socket, clients->socket_name, sizeof(out->socket));
	randombytes_buf(&out->token, sizeof(out->token));

	pthread_mutex_lock(&tickets->lock);
	index = tickets->next++ % TICKETS;
	out->token.bytes[0] = (uint8_t)index;
	out->token.bytes[1] = (uint8_t)(index >> 8);
	tickets->issued[index].token = out->token;
	tickets->issued[index].ino = ino;
	tickets->issued[index].oflags = oflags;
	pthread_mutex_unlock(&tickets->lock);
}

int tickets_redeem(struct clients *clients, const struct ticket_token *token, uint64_t *ino,
		   int *oflags)
{
	struct tickets *tickets = &clients->tickets;
	uint32_t index = token_index(token);
	int err = -ESTALE;

	pthread_mutex_lock(&tickets->lock);
	if (tickets->issued[index].ino &&
	    !sodium_memcmp(&tickets->issued[index].token, token, sizeof(*token))) {
		*ino = tickets->issued[index].ino;
		*oflags = tickets->issued[index].oflags;
		tickets->issued[index].ino = 0;
		err = 0;
	}
	pthread_mutex_unlock(&tickets->lock);
	return err;
}
