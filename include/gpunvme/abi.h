/* What holds between a program's kernels and a library of any other version.
 *
 * Kernels inline the headers of this folder, so they work only with a library that was built from
 * the same ones. GNV_ABI names them. `make lint` fails if they change and it does not.
 *
 * For a kernel to find a mismatch, three things never change: gnv_view; the first word of what its
 * `state` points to, which points to a struct gnv_abi; and the declarations here. */
#ifndef GPUNVME_ABI_H
#define GPUNVME_ABI_H

#include "libc.h"

#define GNV_ABI 1U

/* The start of a view's state. */
struct gnv_abi {
	uint32_t library;
	uint32_t refused; /* that of a kernel which found another here, or 0 */
};

#ifdef __CUDACC_RTC__

/* NVRTC refuses the host calls of gpunvme.h, which declares this for everyone else. */
typedef struct gnv_view {
	uint64_t size;
	const struct gnv_file_state *state;
	struct gnv_view_owner *owner;
} gnv_view;

#else

/* The CUDA runtime that is linked into a program, or into one of its shared objects. Only it knows
 * of a launch that it refused, and the library has no other way to reach it. */
struct gnv_runtime {
	/* This thread's last error, which stays pending. Unless that is 0, sets *text. */
	int (*peek)(const char **text);
	struct gnv_runtime *next; /* the library's */
};

#ifdef __cplusplus
extern "C" {
#endif

void gnv_runtime_add(struct gnv_runtime *runtime);
void gnv_runtime_remove(struct gnv_runtime *runtime);

#ifdef __cplusplus
}
#endif

#endif
#endif
