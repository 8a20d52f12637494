/* AES-XTS (IEEE 1619) for GPU threads, 16 bytes at a time.
 *
 * Decryption is the "equivalent inverse cipher" on a state whose columns 1 and 3 are exchanged.
 * Its rows then shift as encryption's do, and a last round differs only in its table, so one short
 * loop does every round in both directions. That keeps a kernel's code and registers few. */
#ifndef GPUNVME_XTS_H
#define GPUNVME_XTS_H

#include "arch.h"

#define GNV_AES_MAX_ROUNDS 14U

/* For each direction, encryption first: what a byte in row 0 adds to its column, in a round and
 * then in the last round. A copy of the table of crc.h follows them. */
#define GNV_AES_TABLE_WORDS 1024U

/* Of a key in device memory. A round key's address then tells the round, which saves a register. */
#define GNV_AES_ALIGN_BYTES 256U

/* One AES key, for one direction. */
struct __attribute__((aligned(16))) gnv_aes {
	uint32_t keys[GNV_AES_MAX_ROUNDS + 1][4];
	const uint32_t *table;
	uint32_t first; /* of the round keys; a shorter key has none at the front */
};

struct gnv_xts_key {
	struct gnv_aes encrypt;
	struct gnv_aes decrypt;
	struct gnv_aes tweak;
};

/* Bytes of a file, to be encrypted from `buf` into `blocks`, or decrypted the other way. Those to
 * be encrypted are whole blocks. */
struct gnv_cipher_job {
	const struct gnv_xts_key *const *key;
	uint8_t *buf;
	uint8_t *blocks; /* the whole ones that hold the bytes; may be `buf` */
	uint32_t *crcs;  /* one for each of those, or NULL */
	uint64_t off_bytes;
	uint32_t len_bytes;
};

#if defined(__CUDACC__) || defined(GNV_ARCH_PRIMITIVES)

GNV_INLINE const uint32_t *gnv_xts_crc_table(const struct gnv_xts_key *key)
{
	return key->encrypt.table + GNV_AES_TABLE_WORDS;
}

GNV_INLINE uint4 gnv_unit_xor(uint4 a, uint4 b)
{
	return make_uint4(a.x ^ b.x, a.y ^ b.y, a.z ^ b.z, a.w ^ b.w);
}

GNV_INLINE uint32_t gnv_rotate(uint32_t word, uint32_t nbits)
{
	return word << nbits | word >> (32 - nbits);
}

GNV_INLINE uint32_t gnv_aes_column(const uint32_t *table, uint32_t a, uint32_t b, uint32_t c,
				   uint32_t d)
{
	return table[a & 0xff] ^ gnv_rotate(table[b >> 8 & 0xff], 8) ^
	       gnv_rotate(table[c >> 16 & 0xff], 16) ^ gnv_rotate(table[d >> 24], 24);
}

GNV_INLINE bool gnv_aes_is_round(const uint4 *key, uint32_t round)
{
	return (uint32_t)(uintptr_t)key % GNV_AES_ALIGN_BYTES == round * (uint32_t)sizeof(*key);
}

GNV_INLINE uint4 gnv_aes_run(const struct gnv_aes *aes, uint4 s)
{
	const uint4 *key = (const uint4 *)aes->keys + aes->first;
	const uint32_t *table = aes->table;

	s = gnv_unit_xor(s, *key);
	GNV_ROLLED
	do {
		if (gnv_aes_is_round(key, GNV_AES_MAX_ROUNDS - 1))
			table += 256;
		s = gnv_unit_xor(make_uint4(gnv_aes_column(table, s.x, s.y, s.z, s.w),
					    gnv_aes_column(table, s.y, s.z, s.w, s.x),
					    gnv_aes_column(table, s.z, s.w, s.x, s.y),
					    gnv_aes_column(table, s.w, s.x, s.y, s.z)),
				 *++key);
	} while (!gnv_aes_is_round(key, GNV_AES_MAX_ROUNDS));
	return s;
}

/* The tweak of the first 16 bytes of the block with this number. */
GNV_INLINE uint4 gnv_xts_tweak(const struct gnv_xts_key *key, uint64_t number)
{
	return gnv_aes_run(&key->tweak,
			   make_uint4((uint32_t)number, (uint32_t)(number >> 32), 0, 0));
}

/* The tweak that comes `nunits` times 16 bytes later, for 0 to 32: a product in GF(2^128). */
GNV_INLINE uint4 gnv_xts_advance(uint4 t, uint32_t nunits)
{
	uint64_t out = (uint64_t)t.w << nunits >> 32;
	uint64_t low = ((uint64_t)t.y << 32 | t.x) << nunits ^ out ^ out << 1 ^ out << 2 ^ out << 7;

	return make_uint4((uint32_t)low, (uint32_t)(low >> 32),
			  (uint32_t)(((uint64_t)t.z << 32 | t.y) << nunits >> 32),
			  (uint32_t)(((uint64_t)t.w << 32 | t.z) << nunits >> 32));
}

GNV_INLINE uint4 gnv_xts_unit(const struct gnv_xts_key *key, bool encrypt, uint4 tweak, uint4 value)
{
	uint4 s = gnv_unit_xor(value, tweak);

	s = gnv_aes_run(encrypt ? &key->encrypt : &key->decrypt,
			encrypt ? s : make_uint4(s.x, s.w, s.z, s.y));
	return gnv_unit_xor(encrypt ? s : make_uint4(s.x, s.w, s.z, s.y), tweak);
}

#endif
#endif
