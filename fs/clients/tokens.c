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

void tokens_issue(struct clients *clients, const struct grant *grant, struct attach_token *out)
{
	struct tokens *tokens = &clients->tokens;
	uint32_t index;

	randombytes_buf(out, sizeof(*out));
	pthread_mutex_lock(&tokens->lock);
	index = tokens->next++ % TOKENS;
	out->bytes[0] = (uint8_t)index;
	out->bytes[1] = (uint8_t)(index >> 8);
	tokens->issued[index].token = *out;
	tokens->issued[index].grant = *grant;
	pthread_mutex_unlock(&tokens->lock);
}

void clients_issue_token(struct clients *clients, uint64_t ino, int oflags,
			 struct attach_reply *out)
{
	*out = (struct attach_reply){
		.magic = ATTACH_MAGIC,
		.writers_index = ino % PROTO_WRITERS,
		.version = PROTO_VERSION,
	};
	memcpy(out->socket, clients->socket_name, sizeof(out->socket));
	tokens_issue(clients, &(struct grant){ .ino = ino, .oflags = oflags }, &out->token);
}

int tokens_redeem(struct clients *clients, const struct attach_token *token, struct grant *out)
{
	struct tokens *tokens = &clients->tokens;
	uint32_t index = token_index(token);

	*out = (struct grant){ 0 };
	pthread_mutex_lock(&tokens->lock);
	if (!sodium_memcmp(&tokens->issued[index].token, token, sizeof(*token))) {
		*out = tokens->issued[index].grant;
		tokens->issued[index].grant = (struct grant){ 0 };
	}
	pthread_mutex_unlock(&tokens->lock);
	return out->ino ? 0 : -ESTALE;
}
