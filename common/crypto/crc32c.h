/* CRC32C (Castagnoli) on the CPU. */
#ifndef COMMON_CRYPTO_CRC32C_H
#define COMMON_CRYPTO_CRC32C_H

#include <isa-l/crc.h>
#include <stdint.h>

#ifdef __x86_64__
/* ISA-L 2.30 returns with the upper halves of its AVX-512 registers in use. Until they are cleared,
 * this thread's SSE instructions are slower, and so is OpenSSL's AES. */
__attribute__((target("avx"))) static inline void crc32c_clean_registers(void)
{
	__builtin_ia32_vzeroupper();
}
#endif

/* `before` is the checksum of the bytes that came earlier. `len_bytes` is below 2 GiB. */
static inline uint32_t crc32c_extend(uint32_t before, const void *buf, uint32_t len_bytes)
{
	uint32_t crc = ~crc32_iscsi((unsigned char *)buf, (int)len_bytes, ~before);

#ifdef __x86_64__
	if (__builtin_cpu_supports("avx"))
		crc32c_clean_registers();
#endif
	return crc;
}

/* The standard form: "123456789" gives 0xe3069283. */
static inline uint32_t crc32c(const void *buf, uint32_t len_bytes)
{
	return crc32c_extend(0, buf, len_bytes);
}

#define CRC32C_BLOCK_BYTES 4096U

/* Of block `i` of `nblocks`, for a loop over them. Data that a device has just written is not in
 * the cache, and the CPU does not foresee ISA-L's three streams: this doubles the speed. */
static inline uint32_t crc32c_block(const void *blocks, uint64_t i, uint64_t nblocks)
{
	const char *block = (const char *)blocks + i * CRC32C_BLOCK_BYTES;

	for (unsigned at = 0; i + 1 < nblocks && at < CRC32C_BLOCK_BYTES; at += 64)
		__builtin_prefetch(block + CRC32C_BLOCK_BYTES + at);
	return crc32c(block, CRC32C_BLOCK_BYTES);
}

/* How many of the blocks, from the first, have the checksums in `crcs`. */
static inline uint64_t crc32c_matching(const void *blocks, const uint32_t *crcs, uint64_t nblocks)
{
	uint64_t i = 0;

	while (i < nblocks && crc32c_block(blocks, i, nblocks) == crcs[i])
		i++;
	return i;
}

#endif
