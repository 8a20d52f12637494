/* AES-XTS on the CPU, a 4 KiB block at a time, by OpenSSL.
 *
 * A thread takes a cipher, gives it a key, runs it, and puts it back. Its key and its round keys
 * are in locked memory that core dumps leave out, and putting it back erases them. */
#ifndef COMMON_CRYPTO_CIPHER_H
#define COMMON_CRYPTO_CIPHER_H

#include <stdint.h>

#include "common/diag.h"

#define CIPHER_BLOCK_BYTES 4096U
#define CIPHER_MAX_KEY_BYTES 64U

/* The data's key, and then the tweak's. Keep it in memory from secret_alloc(). */
struct cipher_key {
	uint8_t bytes[CIPHER_MAX_KEY_BYTES];
	uint32_t len_bytes; /* 32 for AES-128-XTS, or 64 for AES-256-XTS */
};

enum cipher_direction {
	CIPHER_DECRYPT,
	CIPHER_ENCRYPT,
};

struct cipher;

/* Once this has succeeded in a process, cipher_take() can't fail there, though it may wait. */
int cipher_init(struct diag *diag);
struct cipher *cipher_take(void);
void cipher_put(struct cipher *cipher);

/* Room for a key that is needed only while the cipher is held. */
struct cipher_key *cipher_spare_key(struct cipher *cipher);

/* If this fails, so does every run. */
void cipher_set_key(struct cipher *cipher, const struct cipher_key *key,
		    enum cipher_direction direction);

/* Takes a cipher and sets its key. For no key it gives NULL, which cipher_put() accepts. */
struct cipher *cipher_start(const struct cipher_key *key, enum cipher_direction direction);

/* Block i's tweak is the number `first` + i. `dst` is `src`, or does not overlap it. Neither need
 * be aligned. Returns 0 or -EIO. */
int cipher_run(struct cipher *cipher, uint64_t first, void *dst, const void *src, uint64_t nblocks);

/* These two also take each block's CRC32C while it is in the cache, unless `crcs` is NULL.
 * cipher_open() decrypts up to the first block that does not match, and returns how many it did.
 * That block of `dst` may have been zeroed. With no cipher it only checks `src`. */
uint64_t cipher_open(struct cipher *cipher, uint64_t first, void *dst, const void *src,
		     uint64_t nblocks, const uint32_t *crcs);
int cipher_seal(struct cipher *cipher, uint64_t first, void *dst, const void *src, uint64_t nblocks,
		uint32_t *crcs);

#endif
