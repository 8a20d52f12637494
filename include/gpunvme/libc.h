/* What the headers take from the C library. No other header of ours includes a system header.
 *
 * NVRTC, which compiles the kernels of CuPy and Numba, has none. For it they are spelled out here,
 * with Linux's values, and with the types that <cuda/std/cstdint> would give. */
#ifndef GPUNVME_LIBC_H
#define GPUNVME_LIBC_H

#ifndef __CUDACC_RTC__

#include <assert.h>
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

/* A function that only the library calls. */
#define GNV_HOST_INLINE static inline

#else

#define GNV_HOST_INLINE [[maybe_unused]] static __device__ /* NVRTC refuses host functions */

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef uint64_t uintptr_t;
typedef long ssize_t;
typedef long off_t;

/* Constants, so that a later header may define the macros. */
#ifndef UINT64_MAX
constexpr uint16_t UINT16_MAX = 0xffff;
constexpr uint32_t UINT32_MAX = ~0U;
constexpr uint64_t UINT64_MAX = ~0ULL;
constexpr int64_t INT64_MAX = UINT64_MAX >> 1;
using UINT64_C = uint64_t;
#endif

#define EIO 5
#define EBADF 9
#define EINVAL 22
#define ENOSPC 28
#define ERANGE 34
#define EPROTO 71
#define ENOTSUP 95
#define ETIMEDOUT 110

#endif
#endif
