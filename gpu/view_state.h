/* Builds what kernels see of a view. */
#ifndef GPU_VIEW_STATE_H
#define GPU_VIEW_STATE_H

#include "gpu/gpu.h"
#include "gpu/lease.h"
#include "gpunvme/view.h"

/* Leaves a struct gnv_view_state, and all that it points to, at the start of *out. The lease's
 * checksums are all loaded. Needs the channel's context current, and the session's gpu_lock. */
int view_state_upload(struct channel *channel, const struct lease *lease,
		      const struct gnv_region *regions, uint32_t nregions, uint32_t timeout_ms,
		      struct gpu_scratch **out);

#endif
