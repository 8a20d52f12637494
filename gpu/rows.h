/* The description of a gather, as the host's and the GPU's both take it. */
#ifndef GPU_ROWS_H
#define GPU_ROWS_H

#include "gpunvme.h"

/* Copies `given` with its defaults filled in. Then every row below out->nrows lies in a file of
 * `size_bytes`, and nindices * row_bytes fits an ssize_t. The indices are not looked at. */
int rows_check(const struct gnv_rows *given, uint64_t size_bytes, struct gnv_rows *out);

#endif
