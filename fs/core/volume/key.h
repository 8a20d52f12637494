/* A volume's key, and the user's key that it is wrapped in. See docs/internals/format.md. */
#ifndef FS_CORE_VOLUME_KEY_H
#define FS_CORE_VOLUME_KEY_H

#include "common/crypto/cipher.h"
#include "common/crypto/user_key.h"
#include "fs/core/fs.h"

#define KEY_MIN_MEMORY_BYTES (UINT64_C(8) << 10)
#define KEY_MAX_MEMORY_BYTES (UINT64_C(4) << 30)
#define KEY_DEFAULT_MEMORY_BYTES (UINT64_C(256) << 20)
#define KEY_MAX_PASSES 32
#define KEY_DEFAULT_PASSES 3

/* What Argon2id is to cost. Zero is the default for each. */
struct key_cost {
	uint64_t memory_bytes;
	uint32_t passes;
};

/* Makes a random key for fs_format(), wrapped in `user`. `cipher` is an FS_CIPHER_. */
int key_create(enum fs_cipher cipher, const struct user_key *user, struct key_cost cost,
	       struct fs_key **out, struct diag *diag);

/* Gives the key of the volume on `devs`. -EKEYREJECTED if `user` is wrong. */
int key_unwrap(struct block_dev *const *devs, size_t ndevs, const struct user_key *user,
	       struct fs_key **out, struct diag *diag);

/* Wraps the closed volume's key in `user` alone. A power cut leaves the old wrap or the new. */
int key_rewrap(struct block_dev *const *devs, size_t ndevs, struct fs_key *key,
	       const struct user_key *user, struct key_cost cost, struct diag *diag);

/* `key` may be NULL. */
void key_free(struct fs_key *key);

/* For a program: reads the key file, or if `path` is NULL asks for a passphrase, and unwraps.
 * Gives NULL for a volume that is not encrypted. `option` is how the program takes `path`. */
int key_obtain(const struct fs_devices *devices, const char *path, const char *option,
	       struct fs_key **out, struct diag *diag);

/* "aes-256-xts" and so on. */
const char *key_cipher_name(enum fs_cipher cipher);

/* The name of the key's cipher, or for NULL "none". */
const char *key_describe(const struct fs_key *key);

/* ---- For the file system, and for those who serve its leases ---- */

struct disk_label;

/* Marks a label as that of an encrypted volume, and gives it the wrap. */
void key_fill_label(const struct fs_key *key, struct disk_label *label);

/* Checks that `key`, which may be NULL, is the one for the volume with this label on `dev`. */
int key_check(const struct fs_key *key, const struct block_dev *dev, const struct disk_label *label,
	      struct diag *diag);

/* The key of a file's data; for inode 0, that of the metadata. */
void key_derive(const struct fs_key *key, uint64_t ino, struct cipher_key *out);

/* Takes a cipher with that key, for cipher_put(). */
struct cipher *key_cipher(const struct fs_key *key, uint64_t ino, enum cipher_direction direction);

/* cipher_open() for a file's blocks, from `first`. `key` is NULL unless the volume is encrypted. */
uint64_t key_open_blocks(const struct fs_key *key, uint64_t ino, uint64_t first, void *dst,
			 const void *src, uint64_t nblocks, const uint32_t *crcs);

#endif
