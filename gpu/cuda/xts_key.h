/* What the host prepares for the device's AES-XTS. */
#ifndef GPU_CUDA_XTS_KEY_H
#define GPU_CUDA_XTS_KEY_H

#include "common/crypto/cipher.h"
#include "gpunvme/crc.h"
#include "gpunvme/xts.h"

#define XTS_TABLE_WORDS (GNV_AES_TABLE_WORDS + GNV_CRC_TABLE_WORDS)

/* To be copied to each GPU. */
void xts_fill_table(uint32_t table[XTS_TABLE_WORDS]);

/* `table` is where kernels find that copy. `out` is as secret as `key`. */
void xts_expand(const struct cipher_key *key, const uint32_t *table, struct gnv_xts_key *out);

#endif
