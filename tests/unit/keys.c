/* Makes the keys that tests use. */
#include "tests/unit/keys.h"

#include <stdlib.h>
#include <string.h>

#include "common/crypto/secret.h"

struct user_key *keys_passphrase(const char *text)
{
	struct user_key *user = secret_alloc(sizeof(*user) + strlen(text));

	if (!user)
		abort();
	*user = (struct user_key){ .len_bytes = strlen(text) };
	memcpy(user->bytes, text, user->len_bytes);
	return user;
}

struct fs_key *keys_create(enum fs_cipher cipher, const char *passphrase)
{
	struct user_key *user = keys_passphrase(passphrase);
	struct fs_key *key;

	if (key_create(cipher, user, KEYS_CHEAP, &key, NULL))
		abort();
	secret_free(user);
	return key;
}

const struct fs_key *keys_for_volume(void)
{
	static struct fs_key *key;
	const char *wanted = getenv("GPUNVME_TEST_ENCRYPTED");

	if (!key && wanted && *wanted)
		key = keys_create(FS_CIPHER_AES_256_XTS, "test");
	return key;
}

void keys_stay_plain(void)
{
	unsetenv("GPUNVME_TEST_ENCRYPTED");
}
