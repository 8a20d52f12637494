/* A pool of AES-XTS ciphers.
 *
 * This calls OpenSSL's provider interface, provider-cipher(7), and not the EVP layer over it,
 * because EVP has no supported way to keep round keys out of swap and core dumps. It does not say
 * where they are. Its secure heap is not used for them. CRYPTO_set_mem_functions() works only
 * before a process's first use of OpenSSL, which a library cannot arrange. The libraries whose
 * contexts the caller allocates, Nettle and Mbed TLS, do XTS one AES block at a time.
 *
 * libcrypto is loaded only for an encrypted volume. A process has one, the first to be loaded, so
 * linking it would force the system's on programs that bring a newer one. */
#include "common/crypto/cipher.h"

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <openssl/core_dispatch.h>
#include <openssl/crypto.h>
#include <openssl/provider.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "common/crypto/secret.h"
#include "common/util.h"

#define SONAME "libcrypto.so." OPENSSL_MSTR(OPENSSL_SHLIB_VERSION)
#define LIBCRYPTO(name) ((typeof(name) *)dlsym(libcrypto, #name))

struct algorithm {
	const char *name;
	uint32_t key_bytes;
	OSSL_FUNC_cipher_newctx_fn *create;
	OSSL_FUNC_cipher_freectx_fn *destroy;
	OSSL_FUNC_cipher_encrypt_init_fn *init[2]; /* by direction */
	OSSL_FUNC_cipher_cipher_fn *run;
};

/* Constant once loaded. */
static struct algorithm algorithms[] = {
	{ .name = "AES-128-XTS", .key_bytes = 32 },
	{ .name = "AES-256-XTS", .key_bytes = 64 },
};
static void *libcrypto;
static void *provider_context;

struct cipher {
	struct cipher *next;  /* that is idle */
	struct cipher *older; /* of all */
	struct cipher_key *spare;
	void *contexts[ARRAY_SIZE(algorithms)];
	const struct algorithm *algorithm; /* whose context has a key, or NULL */
	enum cipher_direction direction;
};

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
static pthread_cond_t returned = PTHREAD_COND_INITIALIZER;
static struct cipher *idle, *newest;
static bool ready;

/* A key of no value overwrites every round key. OpenSSL wants its halves to differ. */
static void blank_context(const struct algorithm *algorithm, void *context)
{
	static const uint8_t blank[CIPHER_MAX_KEY_BYTES] = { 1 };

	algorithm->init[CIPHER_ENCRYPT](context, blank, algorithm->key_bytes, NULL, 0, NULL);
}

/* A child inherits no memory locks, so it starts afresh, without the keys of other threads. */
static void in_child(void)
{
	for (; newest; newest = newest->older)
		for (size_t i = 0; i < ARRAY_SIZE(algorithms); i++)
			blank_context(&algorithms[i], newest->contexts[i]);
	pthread_mutex_init(&lock, NULL);
	pthread_cond_init(&returned, NULL);
	idle = NULL;
	ready = false;
}

static void take_functions(struct algorithm *algorithm, const OSSL_DISPATCH *entry)
{
	for (; entry->function_id; entry++) {
		if (entry->function_id == OSSL_FUNC_CIPHER_NEWCTX)
			algorithm->create = OSSL_FUNC_cipher_newctx(entry);
		else if (entry->function_id == OSSL_FUNC_CIPHER_FREECTX)
			algorithm->destroy = OSSL_FUNC_cipher_freectx(entry);
		else if (entry->function_id == OSSL_FUNC_CIPHER_ENCRYPT_INIT)
			algorithm->init[CIPHER_ENCRYPT] = OSSL_FUNC_cipher_encrypt_init(entry);
		else if (entry->function_id == OSSL_FUNC_CIPHER_DECRYPT_INIT)
			algorithm->init[CIPHER_DECRYPT] = OSSL_FUNC_cipher_decrypt_init(entry);
		else if (entry->function_id == OSSL_FUNC_CIPHER_CIPHER)
			algorithm->run = OSSL_FUNC_cipher_cipher(entry);
	}
}

/* In a library context of our own, which the program's use of OpenSSL does not touch. */
static void load(void)
{
	const OSSL_ALGORITHM *offer;
	OSSL_PROVIDER *provider;
	OSSL_LIB_CTX *library;
	int no_cache;

	pthread_atfork(NULL, NULL, in_child);
	libcrypto = dlopen(SONAME, RTLD_NOW | RTLD_LOCAL);
	library = libcrypto ? LIBCRYPTO(OSSL_LIB_CTX_new)() : NULL;
	provider = library ? LIBCRYPTO(OSSL_PROVIDER_load)(library, "default") : NULL;
	if (!provider)
		return;
	provider_context = LIBCRYPTO(OSSL_PROVIDER_get0_provider_ctx)(provider);
	offer = LIBCRYPTO(OSSL_PROVIDER_query_operation)(provider, OSSL_OP_CIPHER, &no_cache);
	for (; offer && offer->algorithm_names; offer++)
		for (size_t i = 0; i < ARRAY_SIZE(algorithms); i++)
			if (strstr(offer->algorithm_names, algorithms[i].name))
				take_functions(&algorithms[i], offer->implementation);
}

/* Only then can the C library tell a context's size. */
static bool openssl_uses_malloc(void)
{
	CRYPTO_malloc_fn allocate;

	LIBCRYPTO(CRYPTO_get_mem_functions)(&allocate, NULL, NULL);
	return allocate == LIBCRYPTO(CRYPTO_malloc);
}

static void *create_context(const struct algorithm *algorithm)
{
	void *context = algorithm->create(provider_context);

	if (!context || !secret_protect(context, malloc_usable_size(context)))
		return context;
	algorithm->destroy(context);
	return NULL;
}

/* Ciphers are never freed: there are as many as were ever in use at once. */
static bool add_cipher(void)
{
	struct cipher *cipher = calloc(1, sizeof(*cipher));
	size_t count = 0;

	if (!cipher)
		return false;
	cipher->spare = secret_alloc(sizeof(*cipher->spare));
	while (cipher->spare && count < ARRAY_SIZE(algorithms) &&
	       (cipher->contexts[count] = create_context(&algorithms[count])))
		count++;
	if (count == ARRAY_SIZE(algorithms)) {
		cipher->next = idle;
		idle = cipher;
		cipher->older = newest;
		__atomic_store_n(&newest, cipher, __ATOMIC_RELEASE); /* a fork takes no lock */
		return true;
	}
	while (count--)
		algorithms[count].destroy(cipher->contexts[count]);
	secret_free(cipher->spare);
	free(cipher);
	return false;
}

int cipher_init(struct diag *diag)
{
	bool ok;

	pthread_once(&load_once, load);
	if (!libcrypto)
		return diag_set(diag, -ENOTSUP, "cannot load OpenSSL's libcrypto; install libssl3");
	if (!openssl_uses_malloc())
		return diag_set(
			diag, -ENOTSUP,
			"this program gave OpenSSL an allocator of its own, so keys cannot be locked in memory");
	for (const struct algorithm *at = algorithms; at < algorithms + ARRAY_SIZE(algorithms);
	     at++)
		if (!at->create || !at->destroy || !at->init[0] || !at->init[1] || !at->run)
			return diag_set(diag, -ENOTSUP, "OpenSSL's default provider has no %s",
					at->name);
	pthread_mutex_lock(&lock);
	ok = ready = ready || add_cipher();
	pthread_mutex_unlock(&lock);
	return ok ? 0 : secret_explain(diag);
}

struct cipher *cipher_take(void)
{
	struct cipher *cipher;

	pthread_mutex_lock(&lock);
	while (!idle && !add_cipher())
		pthread_cond_wait(&returned, &lock);
	cipher = idle;
	idle = cipher->next;
	pthread_mutex_unlock(&lock);
	return cipher;
}

static void *context_of(const struct cipher *cipher)
{
	return cipher->contexts[cipher->algorithm - algorithms];
}

static void forget_key(struct cipher *cipher)
{
	if (cipher->algorithm)
		blank_context(cipher->algorithm, context_of(cipher));
	cipher->algorithm = NULL;
}

void cipher_put(struct cipher *cipher)
{
	if (!cipher)
		return;
	forget_key(cipher);
	explicit_bzero(cipher->spare, sizeof(*cipher->spare));
	pthread_mutex_lock(&lock);
	cipher->next = idle;
	idle = cipher;
	pthread_cond_signal(&returned);
	pthread_mutex_unlock(&lock);
}

struct cipher_key *cipher_spare_key(struct cipher *cipher)
{
	return cipher->spare;
}

void cipher_set_key(struct cipher *cipher, const struct cipher_key *key,
		    enum cipher_direction direction)
{
	forget_key(cipher);
	cipher->direction = direction;
	for (size_t i = 0; i < ARRAY_SIZE(algorithms); i++)
		if (algorithms[i].key_bytes == key->len_bytes &&
		    algorithms[i].init[direction](cipher->contexts[i], key->bytes, key->len_bytes,
						  NULL, 0, NULL))
			cipher->algorithm = &algorithms[i];
}

struct cipher *cipher_start(const struct cipher_key *key, enum cipher_direction direction)
{
	struct cipher *cipher = key ? cipher_take() : NULL;

	if (cipher)
		cipher_set_key(cipher, key, direction);
	return cipher;
}

static bool run_block(struct cipher *cipher, uint64_t first, void *dst, const void *src, uint64_t i)
{
	const struct algorithm *algorithm = cipher->algorithm;
	uint64_t tweak[2] = { htole64(first + i), 0 };
	size_t at = i * CIPHER_BLOCK_BYTES, len_bytes;

	return algorithm &&
	       algorithm->init[cipher->direction](context_of(cipher), NULL, 0, (uint8_t *)tweak,
						  sizeof(tweak), NULL) &&
	       algorithm->run(context_of(cipher), (uint8_t *)dst + at, &len_bytes,
			      CIPHER_BLOCK_BYTES, (const uint8_t *)src + at, CIPHER_BLOCK_BYTES);
}

int cipher_run(struct cipher *cipher, uint64_t first, void *dst, const void *src, uint64_t nblocks)
{
	return cipher_seal(cipher, first, dst, src, nblocks, NULL);
}

/* AES is slow enough to hide its waits for memory, and the CRC is not. So it goes first, and the
 * CRC finds the block in the cache. */
static bool open_apart(struct cipher *cipher, uint64_t first, uint8_t *dst, const uint8_t *src,
		       uint64_t i, uint32_t crc)
{
	size_t at = i * CIPHER_BLOCK_BYTES;

	if (run_block(cipher, first, dst, src, i) && crc32c(src + at, CIPHER_BLOCK_BYTES) == crc)
		return true;
	memset(dst + at, 0, CIPHER_BLOCK_BYTES);
	return false;
}

uint64_t cipher_open(struct cipher *cipher, uint64_t first, void *dst, const void *src,
		     uint64_t nblocks, const uint32_t *crcs)
{
	if (!cipher)
		return crcs ? crc32c_matching(src, crcs, nblocks) : nblocks;
	for (uint64_t i = 0; i < nblocks; i++) {
		bool ok;

		if (crcs && dst != src)
			ok = open_apart(cipher, first, dst, src, i, crcs[i]);
		else
			ok = (!crcs || crc32c_block(src, i, nblocks) == crcs[i]) &&
			     run_block(cipher, first, dst, src, i);
		if (!ok)
			return i;
	}
	return nblocks;
}

int cipher_seal(struct cipher *cipher, uint64_t first, void *dst, const void *src, uint64_t nblocks,
		uint32_t *crcs)
{
	for (uint64_t i = 0; i < nblocks; i++) {
		if (!run_block(cipher, first, dst, src, i))
			return -EIO;
		if (crcs)
			crcs[i] =
				crc32c((uint8_t *)dst + i * CIPHER_BLOCK_BYTES, CIPHER_BLOCK_BYTES);
	}
	return 0;
}
