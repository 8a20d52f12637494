/* Tickets that kernels never awaited. Both calls need the channel's context current. */
#ifndef GPU_VIEW_TICKETS_H
#define GPU_VIEW_TICKETS_H

#include "gpu/view/state.h"

/* Waits until the commands of a view's tickets have completed, or else stops the channel. The
 * view's kernels have ended and left `image`; other views' may be running on the same queues. */
int view_tickets_drain(const struct view_plan *plan, const void *image);

/* Takes back the slots of drained tickets. No view uses the channel. */
int view_tickets_reclaim(struct channel *channel);

#endif
