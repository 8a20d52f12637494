/* Tokens: what a client shows on its socket, for a right that the kernel has checked. */
#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "fs/clients/internal.h"
#include "fs/core/space/runs.h"

#define FOLDER_TOKEN_NS (10 * NS_PER_S) /* for what the daemon is not told of: mounts, groups */

int tokens_init(struct tokens *tokens)
{
	pthread_mutex_init(&tokens->lock, NULL);
	tokens->count = tokens->capacity = TOKENS;
	tokens->issued = calloc(TOKENS, sizeof(*tokens->issued));
	if (!tokens->issued)
		return -ENOMEM;
	return sodium_init() < 0 ? -EIO : 0;
}

/* A token's first word says where it is kept. The rest is its secret. Needs the lock. */
static void keep(struct tokens *tokens, uint32_t index, const struct grant *grant,
		 struct attach_token *token)
{
	memcpy(token, &index, sizeof(index));
	tokens->issued[index] = (struct issued){ .token = *token, .grant = *grant };
}

void tokens_issue(struct clients *clients, const struct grant *grant, struct attach_token *out)
{
	struct tokens *tokens = &clients->tokens;

	randombytes_buf(out, sizeof(*out));
	pthread_mutex_lock(&tokens->lock);
	keep(tokens, tokens->next++ % TOKENS, grant, out);
	pthread_mutex_unlock(&tokens->lock);
}

static void describe(const struct clients *clients, uint64_t ino, struct attach_reply *out)
{
	*out = (struct attach_reply){
		.magic = ATTACH_MAGIC,
		.writers_index = ino % PROTO_WRITERS,
		.version = PROTO_VERSION,
	};
	memcpy(out->socket, clients->socket_name, sizeof(out->socket));
}

/* Needs the lock. Returns 0 when out of memory. */
static uint32_t take_pass(struct tokens *tokens)
{
	uint32_t pass = tokens->first_free;
	struct issued *issued;

	if (pass) {
		tokens->first_free = tokens->issued[pass].next_free;
		return pass;
	}
	issued = array_grow(tokens->issued, tokens->count, &tokens->capacity, sizeof(*issued));
	if (!issued)
		return 0;
	tokens->issued = issued;
	return (uint32_t)tokens->count++;
}

int clients_attach_file(struct clients *clients, uint64_t ino, int oflags, uint32_t *pass,
			struct attach_reply *out)
{
	struct tokens *tokens = &clients->tokens;
	int err = 0;

	describe(clients, ino, out);
	randombytes_buf(&out->token, sizeof(out->token));
	pthread_mutex_lock(&tokens->lock);
	if (*pass)
		out->token = tokens->issued[*pass].token;
	else if ((*pass = take_pass(tokens)))
		keep(tokens, *pass, &(struct grant){ ino, oflags, .kind = GRANT_FILE },
		     &out->token);
	else
		err = -ENOMEM;
	pthread_mutex_unlock(&tokens->lock);
	return err;
}

void clients_detach_file(struct clients *clients, uint32_t pass)
{
	struct tokens *tokens = &clients->tokens;

	if (!pass)
		return;
	pthread_mutex_lock(&tokens->lock);
	tokens->issued[pass] = (struct issued){ .next_free = tokens->first_free };
	tokens->first_free = pass;
	pthread_mutex_unlock(&tokens->lock);
}

void clients_attach_folder(struct clients *clients, uint64_t dir, uid_t uid,
			   struct attach_reply *out)
{
	const struct grant grant = { dir, .kind = GRANT_FIND, .like.uid = uid,
				     .until_ns = now_ns() + FOLDER_TOKEN_NS };

	describe(clients, dir, out);
	tokens_issue(clients, &grant, &out->token);
}

void clients_attach_template(struct clients *clients, uint64_t dir, const struct fs_new *like,
			     uint64_t made_ns, struct attach_reply *out)
{
	const struct grant grant = { dir, .kind = GRANT_CREATE, .like = *like,
				     .until_ns = made_ns + FOLDER_TOKEN_NS };

	describe(clients, dir, out);
	tokens_issue(clients, &grant, &out->token);
}

void clients_revoke_folder(struct clients *clients, uint64_t dir)
{
	struct tokens *tokens = &clients->tokens;

	pthread_mutex_lock(&tokens->lock);
	tokens->revoked_ns[dir % REVOCATIONS] = now_ns() + FOLDER_TOKEN_NS;
	pthread_mutex_unlock(&tokens->lock);
}

void clients_revoke_folders(struct clients *clients)
{
	for (unsigned hash = 0; hash < REVOCATIONS; hash++)
		clients_revoke_folder(clients, hash);
}

int tokens_redeem(struct clients *clients, const struct attach_token *token, struct grant *out)
{
	struct tokens *tokens = &clients->tokens;
	uint32_t index;

	memcpy(&index, token, sizeof(index));
	*out = (struct grant){ 0 };
	pthread_mutex_lock(&tokens->lock);
	if (index < tokens->count &&
	    !sodium_memcmp(&tokens->issued[index].token, token, sizeof(*token))) {
		*out = tokens->issued[index].grant;
		if (out->kind == GRANT_CONNECT)
			tokens->issued[index].grant = (struct grant){ 0 };
	}
	if (out->until_ns &&
	    out->until_ns <= MAX(now_ns(), tokens->revoked_ns[out->ino % REVOCATIONS]))
		*out = (struct grant){ 0 };
	pthread_mutex_unlock(&tokens->lock);
	return out->ino ? 0 : -ESTALE;
}
