/* Wrapping and unwrapping a volume's key, and deriving the keys of files from it. */
#include "fs/core/volume/key.h"

#include <ctype.h>
#include <errno.h>
#include <sodium.h>
#include <string.h>

#include "common/crypto/secret.h"
#include "common/units.h"
#include "common/util.h"
#include "fs/core/volume/owner.h"

#define DERIVE_STACK_BYTES 2048
#define WRAP_STACK_BYTES (32 * KIB)
#define WRAP_HEADER_BYTES offsetof(struct disk_key_wrap, nonce)

_Static_assert(CIPHER_BLOCK_BYTES == BLOCK_BYTES, "a block is the cipher's unit");
_Static_assert(offsetof(struct disk_label, reserved1) <= SECTOR_BYTES,
	       "a new wrap changes one sector");

struct fs_key {
	uint8_t volume[VOLUME_KEY_BYTES];
	uint8_t wrapping[crypto_aead_xchacha20poly1305_ietf_KEYBYTES]; /* only during a call */
	struct disk_key_wrap wrap;
};

const char *key_cipher_name(enum fs_cipher cipher)
{
	return cipher == FS_CIPHER_AES_128_XTS ? "aes-128-xts" : "aes-256-xts";
}

const char *key_describe(const struct fs_key *key)
{
	return key ? key_cipher_name(key->wrap.cipher) : "none";
}

static int key_alloc(struct fs_key **out, struct diag *diag)
{
	int err = sodium_init() < 0 ? diag_set(diag, -EIO, "cannot start libsodium")
				    : cipher_init(diag);

	if (err)
		return err;
	*out = secret_alloc(sizeof(**out));
	if (*out)
		return 0;
	secret_explain(diag);
	return -ENOMEM;
}

void key_free(struct fs_key *key)
{
	secret_free(key);
}

static int stretch(struct fs_key *key, const struct disk_key_wrap *wrap,
		   const struct user_key *user, struct diag *diag)
{
	if (!crypto_pwhash(key->wrapping, sizeof(key->wrapping), (const char *)user->bytes,
			   user->len_bytes, wrap->salt, wrap->passes, wrap->memory_kib * KIB,
			   crypto_pwhash_ALG_ARGON2ID13))
		return 0;
	return diag_set(diag, -ENOMEM, "out of memory: stretching the key takes %s",
			units_size(wrap->memory_kib * KIB).text);
}

/* libsodium works on the stack, and does not erase all that it leaves there. */
static void end_wrapping(struct fs_key *key)
{
	sodium_memzero(key->wrapping, sizeof(key->wrapping));
	secret_erase_traces(WRAP_STACK_BYTES);
}

static bool cost_ok(uint64_t memory_bytes, uint32_t passes)
{
	return memory_bytes >= KEY_MIN_MEMORY_BYTES && memory_bytes <= KEY_MAX_MEMORY_BYTES &&
	       passes && passes <= KEY_MAX_PASSES;
}

static int wrap_key(struct fs_key *key, uint32_t cipher, const struct user_key *user,
		    struct key_cost cost, struct disk_key_wrap *wrap, struct diag *diag)
{
	int err;

	cost.memory_bytes = cost.memory_bytes ?: KEY_DEFAULT_MEMORY_BYTES;
	cost.passes = cost.passes ?: KEY_DEFAULT_PASSES;
	if (!cost_ok(cost.memory_bytes, cost.passes))
		return diag_set(diag, -EINVAL,
				"Argon2id takes from %s to %s of memory, and 1 to %d passes",
				units_size(KEY_MIN_MEMORY_BYTES).text,
				units_size(KEY_MAX_MEMORY_BYTES).text, KEY_MAX_PASSES);
	*wrap = (struct disk_key_wrap){ .cipher = cipher,
					.kdf = KDF_ARGON2ID,
					.passes = cost.passes,
					.memory_kib = cost.memory_bytes / KIB };
	randombytes_buf(wrap->salt, sizeof(wrap->salt));
	randombytes_buf(wrap->nonce, sizeof(wrap->nonce));
	err = stretch(key, wrap, user, diag);
	if (!err)
		crypto_aead_xchacha20poly1305_ietf_encrypt_detached(
			wrap->key, wrap->tag, NULL, key->volume, sizeof(key->volume),
			(const uint8_t *)wrap, WRAP_HEADER_BYTES, NULL, wrap->nonce, key->wrapping);
	end_wrapping(key);
	return err;
}

static int hand_over(int err, struct fs_key *key, struct fs_key **out)
{
	if (err)
		key_free(key);
	else
		*out = key;
	return err;
}

int key_create(enum fs_cipher cipher, const struct user_key *user, struct key_cost cost,
	       struct fs_key **out, struct diag *diag)
{
	struct fs_key *key;
	int err = key_alloc(&key, diag);

	if (err)
		return err;
	randombytes_buf(key->volume, sizeof(key->volume));
	return hand_over(wrap_key(key, cipher, user, cost, &key->wrap, diag), key, out);
}

static int not_encrypted(const struct block_dev *dev, struct diag *diag)
{
	return diag_set(diag, -EINVAL, "%s: is not encrypted, so it has no key", dev->name);
}

static int check_wrap(const struct volume *vol, struct diag *diag)
{
	const struct disk_key_wrap *wrap = &vol->label.key_wrap;
	const struct block_dev *dev = volume_primary(vol);

	if (!label_is_encrypted(&vol->label))
		return not_encrypted(dev, diag);
	if ((wrap->cipher != FS_CIPHER_AES_256_XTS && wrap->cipher != FS_CIPHER_AES_128_XTS) ||
	    wrap->kdf != KDF_ARGON2ID)
		return diag_set(diag, -EOPNOTSUPP,
				"%s: is encrypted in a way that this program lacks; upgrade it",
				dev->name);
	if (!cost_ok(wrap->memory_kib * KIB, wrap->passes))
		return diag_set(diag, -EUCLEAN, "%s: its label gives Argon2id an impossible cost",
				dev->name);
	return 0;
}

/* What an editor does not show. */
static const char *hint(const struct user_key *user)
{
	const uint8_t *bytes = user->bytes;

	if (user->len_bytes > 1 && bytes[0] >= 0xfe && (bytes[0] ^ bytes[1]) == 1)
		return "; the file starts as UTF-16 does, so if it is text, save it as UTF-8";
	if (isblank(bytes[0]) || isblank(bytes[user->len_bytes - 1]))
		return "; the one given starts or ends with a space, which counts";
	return "";
}

/* The wrap is authenticated, so only the right bytes open it. */
static int try_unwrap(struct fs_key *key, const struct user_key *user, struct diag *diag)
{
	const struct disk_key_wrap *wrap = &key->wrap;
	int err = stretch(key, wrap, user, diag);

	if (!err && crypto_aead_xchacha20poly1305_ietf_decrypt_detached(
			    key->volume, NULL, wrap->key, sizeof(wrap->key), wrap->tag,
			    (const uint8_t *)wrap, WRAP_HEADER_BYTES, wrap->nonce, key->wrapping))
		err = -EKEYREJECTED;
	end_wrapping(key);
	return err;
}

static int unwrap(const struct volume *vol, const struct user_key *user, struct fs_key **out,
		  struct diag *diag)
{
	struct fs_key *key;
	int err = key_alloc(&key, diag);

	if (err)
		return err;
	key->wrap = vol->label.key_wrap;
	err = try_unwrap(key, user, diag);
	if (err == -EKEYREJECTED && user->untrimmed)
		err = try_unwrap(key, user->untrimmed, diag);
	if (err == -EKEYREJECTED)
		diag_format(diag, "%s: wrong key or passphrase%s", volume_primary(vol)->name,
			    hint(user));
	return hand_over(err, key, out);
}

int key_unwrap(struct block_dev *const *devs, size_t ndevs, const struct user_key *user,
	       struct fs_key **out, struct diag *diag)
{
	struct volume vol = { 0 };

	return label_match(&vol, devs, ndevs, false, diag)
		       ?: check_wrap(&vol, diag) ?: unwrap(&vol, user, out, diag);
}

static int ask(const struct block_dev *dev, const char *option, struct user_key **out,
	       struct diag *diag)
{
	struct diag prompt;
	int err;

	diag_format(&prompt, "Passphrase for %s: ", dev->name);
	err = user_key_ask(prompt.text, false, out, diag);
	if (err != -ENOTTY)
		return err;
	return diag_set(diag, -ENOKEY,
			"%s: is encrypted, and no key was given; use %s, or type its passphrase "
			"at a terminal",
			dev->name, option);
}

int key_obtain(const struct fs_devices *devices, const char *path, const char *option,
	       struct fs_key **out, struct diag *diag)
{
	struct volume vol = { 0 };
	struct user_key *user = NULL;
	int err = label_match(&vol, devices->devs, devices->count, false, diag);

	*out = NULL;
	if (err || (!path && !label_is_encrypted(&vol.label)))
		return err;
	err = check_wrap(&vol, diag);
	if (!err)
		err = path ? user_key_read(path, &user, diag)
			   : ask(volume_primary(&vol), option, &user, diag);
	err = err ?: unwrap(&vol, user, out, diag);
	user_key_free(user);
	return err;
}

/* Only one device has the wrap, and label_write() makes each copy durable before the next. */
static int write_wrap(struct volume *vol, const struct disk_key_wrap *wrap, struct diag *diag)
{
	struct block_dev *dev = volume_primary(vol);
	struct disk_label label = vol->label;
	/* If the copies differ, the one that was read may be the only good one, and unflushed. */
	int err = block_flush(dev) ?: label_write(dev, &label);

	label.key_wrap = *wrap;
	err = err ?: header_relabel(vol, volume_primary_index(vol), &label);
	if (err)
		return diag_set(diag, err,
				"%s: cannot write its label (%s); keep both keys, since it may "
				"now have either",
				dev->name, strerror(-err));
	return 0;
}

int key_rewrap(struct block_dev *const *devs, size_t ndevs, struct fs_key *key,
	       const struct user_key *user, struct key_cost cost, struct diag *diag)
{
	struct volume vol = { 0 };
	struct disk_key_wrap wrap;
	int err = owner_open(&vol, devs, ndevs, true, &(struct owner_options){ 0 }, diag);

	if (!err && vol.headless)
		err = label_explain_headless(vol.headless, diag);
	err = err ?: key_check(key, volume_primary(&vol), &vol.label, diag);
	err = err ?: wrap_key(key, key->wrap.cipher, user, cost, &wrap, diag);
	err = err ?: owner_claim(vol.owner, diag) ?: write_wrap(&vol, &wrap, diag);
	if (!err)
		key->wrap = wrap;
	owner_release(vol.owner);
	owner_free(vol.owner);
	return err;
}

void key_fill_label(const struct fs_key *key, struct disk_label *label)
{
	label->incompat |= INCOMPAT_ENCRYPTION;
	label->key_wrap = key->wrap;
}

int key_check(const struct fs_key *key, const struct block_dev *dev, const struct disk_label *label,
	      struct diag *diag)
{
	if (!label_is_encrypted(label))
		return key ? not_encrypted(dev, diag) : 0;
	if (!key)
		return diag_set(diag, -ENOKEY, "%s: is encrypted, and no key was given", dev->name);
	if (memcmp(&key->wrap, &label->key_wrap, sizeof(key->wrap)) != 0)
		return diag_set(diag, -EKEYREJECTED, "%s: wrong key", dev->name);
	return 0;
}

void key_derive(const struct fs_key *key, uint64_t ino, struct cipher_key *out)
{
	out->len_bytes = key->wrap.cipher == FS_CIPHER_AES_128_XTS ? 32 : 64;
	crypto_kdf_derive_from_key(out->bytes, out->len_bytes, ino, ino ? "gnv-data" : "gnv-meta",
				   key->volume);
	secret_erase_traces(DERIVE_STACK_BYTES);
}

struct cipher *key_cipher(const struct fs_key *key, uint64_t ino, enum cipher_direction direction)
{
	struct cipher *cipher = cipher_take();

	key_derive(key, ino, cipher_spare_key(cipher));
	cipher_set_key(cipher, cipher_spare_key(cipher), direction);
	return cipher;
}

uint64_t key_open_blocks(const struct fs_key *key, uint64_t ino, uint64_t first, void *dst,
			 const void *src, uint64_t nblocks, const uint32_t *crcs)
{
	struct cipher *cipher = key ? key_cipher(key, ino, CIPHER_DECRYPT) : NULL;
	uint64_t ngood = cipher_open(cipher, first, dst, src, nblocks, crcs);

	cipher_put(cipher);
	return ngood;
}
