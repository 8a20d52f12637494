/* AES's tables and key schedule (FIPS 197), with a column's first byte lowest in its word. */
#include "gpu/cuda/xts_key.h"

#include <pthread.h>
#include <string.h>

#include "common/crypto/secret.h"

#define EXPAND_STACK_BYTES 512

enum {
	ENCRYPT,
	ENCRYPT_LAST,
	DECRYPT,
	DECRYPT_LAST,
	NTABLES,
};

static pthread_once_t tables_once = PTHREAD_ONCE_INIT;
static uint32_t tables[NTABLES][256];

_Static_assert(sizeof(tables) == GNV_AES_TABLE_WORDS * sizeof(uint32_t), "the layouts agree");
_Static_assert(sizeof(struct gnv_aes) == GNV_AES_ALIGN_BYTES, "each is aligned if the first is");

/* In GF(2^8). */
static uint32_t multiply(uint32_t a, uint32_t b)
{
	uint32_t product = 0;

	for (; b; b >>= 1, a = a << 1 ^ (a & 0x80 ? 0x11b : 0))
		product ^= b & 1 ? a : 0;
	return product;
}

static uint32_t column(uint32_t byte, uint32_t a, uint32_t b, uint32_t c, uint32_t d)
{
	return multiply(byte, a) | multiply(byte, b) << 8 | multiply(byte, c) << 16 |
	       multiply(byte, d) << 24;
}

static void add_entry(uint32_t byte, uint32_t inverse)
{
	uint32_t wide = inverse ^ inverse << 1 ^ inverse << 2 ^ inverse << 3 ^ inverse << 4;
	uint32_t substitute = (wide ^ wide >> 8 ^ 0x63) & 0xff;

	tables[ENCRYPT][byte] = column(substitute, 2, 1, 1, 3);
	tables[ENCRYPT_LAST][byte] = substitute;
	tables[DECRYPT][substitute] = column(byte, 14, 9, 13, 11);
	tables[DECRYPT_LAST][substitute] = byte;
}

/* The powers of 3 are every byte but 0, and 0xf6 is its inverse. */
static void make_tables(void)
{
	uint32_t power = 1, inverse = 1;

	add_entry(0, 0);
	do {
		add_entry(power, inverse);
		power = multiply(power, 3);
		inverse = multiply(inverse, 0xf6);
	} while (power != 1);
}

void xts_fill_table(uint32_t table[XTS_TABLE_WORDS])
{
	pthread_once(&tables_once, make_tables);
	memcpy(table, tables, sizeof(tables));
	gnv_crc_table_init(table + GNV_AES_TABLE_WORDS);
}

/* Passes each byte through a table, as a round does. */
static uint32_t look_up(int which, uint32_t word)
{
	uint32_t sum = 0;

	for (int row = 0; row < 4; row++, word <<= 8)
		sum = (sum << 8 | sum >> 24) ^ tables[which][word >> 24];
	return sum;
}

static void expand(const uint8_t *key, uint32_t nwords, struct gnv_aes *aes)
{
	uint32_t nrounds = nwords + 6, constant = 1, *words;

	aes->first = GNV_AES_MAX_ROUNDS - nrounds;
	words = (uint32_t *)aes->keys + (size_t)4 * aes->first;
	memcpy(words, key, nwords * sizeof(*words));
	for (uint32_t i = nwords; i < 4 * (nrounds + 1); i++) {
		uint32_t word = words[i - 1];

		if (i % nwords == 0) {
			word = look_up(ENCRYPT_LAST, word >> 8 | word << 24) ^ constant;
			constant = multiply(constant, 2);
		} else if (i % nwords == 4) {
			word = look_up(ENCRYPT_LAST, word);
		}
		words[i] = words[i - nwords] ^ word;
	}
}

static void invert(const struct gnv_aes *forward, struct gnv_aes *aes)
{
	const uint32_t first = forward->first, last = GNV_AES_MAX_ROUNDS;

	aes->first = first;
	for (uint32_t round = first; round <= last; round++) {
		for (uint32_t i = 0; i < 4; i++) {
			uint32_t word = forward->keys[first + last - round][(4 - i) % 4];

			if (round != first && round != last)
				word = look_up(DECRYPT, look_up(ENCRYPT_LAST, word));
			aes->keys[round][i] = word;
		}
	}
}

void xts_expand(const struct cipher_key *key, const uint32_t *table, struct gnv_xts_key *out)
{
	uint32_t half_bytes = key->len_bytes / 2;

	pthread_once(&tables_once, make_tables);
	memset(out, 0, sizeof(*out));
	out->encrypt.table = out->tweak.table = table;
	out->decrypt.table = table + GNV_AES_TABLE_WORDS / 2;
	expand(key->bytes, half_bytes / 4, &out->encrypt);
	expand(key->bytes + half_bytes, half_bytes / 4, &out->tweak);
	invert(&out->encrypt, &out->decrypt);
	secret_erase_traces(EXPAND_STACK_BYTES);
}
