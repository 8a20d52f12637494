/* CRC32C (Castagnoli) on the CPU. */
#ifndef DRIVER_CRC32C_H
#define DRIVER_CRC32C_H

#include <isa-l/crc.h>
#include <stdint.h>

/* The standard form: "123456789" gives 0xe3069283. `len_bytes` is below 2 GiB. */
static inline uint32_t crc32c(const void *buf, uint32_t len_bytes)
{
	return ~crc32_iscsi((unsigned char *)buf, (int)len_bytes, ~0U);
}

#endif
