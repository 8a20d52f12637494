/* One-time tokens that stand for an open file. */
#include <errno.h>
#include <sodium.h>
#include <string.h>

#include "fs/clients/internal.h"

int tokens_init(struct tokens *tokens)
{
	pthread_mutex_init(&tokens->lock, NULL);
	return sodium_init() < 0 ? -EIO : 0;
}

/* A token's first two bytes say where it is kept. The rest are its secret. */
static uint32_t token_index(const struct attach_token *token)
{
	return (token->bytes[0] | (uint32_t)token->bytes[1] << 8) % TOKENS;
}

void clients_issue_token(struct clients *clients, uint64_t ino, int oflags,
			 struct attach_reply *out)
{
	struct tokens *tokens = &clients->tokens;
	uint32_t index;

	*out = (struct attach_reply){ .magic = ATTACH_MAGIC, .writers_index = ino % PROTO_WRITERS };
	memcpy(out->socket, clients->socket_name, sizeof(out->socket));
	randombytes_buf(&out->token, sizeof(out->token));

	pthread_mutex_lock(&tokens->lock);
	index = tokens->next++ % TOKENS;
	out->token.bytes[0] = (uint8_t)index;
	out->token.bytes[1] = (uint8_t)(index >> 8);
	tokens->issued[index].token = out->token;
	tokens->issued[index].ino = ino;
	tokens->issued[index].oflags = oflags;
	pthread_mutex_unlock(&tokens->lock);
}

int tokens_redeem(struct clients *clients, const struct attach_token *token, uint64_t *ino,
		  int *oflags)
{
	struct tokens *tokens = &clients->tokens;
	uint32_t index = token_index(token);
	int err = -ESTALE;

	pthread_mutex_lock(&tokens->lock);
	if (tokens->issued[index].ino &&
	    !sodium_memcmp(&tokens->issued[index].token, token, sizeof(*token))) {
		*ino = tokens->issued[index].ino;
		*oflags = tokens->issued[index].oflags;
		tokens->issued[index].ino = 0;
		err = 0;
	}
	pthread_mutex_unlock(&tokens->lock);
	return err;
}
