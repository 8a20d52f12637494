/* A door is a socket of the daemon's that one client finds by a secret name, in any folder of the
 * mount, and so from any container. Nothing of it is stored.
 *
 * A socket that is bound in a mount keeps the mount busy. So a door takes one message, which
 * carries the client's own socket, and is gone. */
#ifndef FS_FUSE_DOOR_H
#define FS_FUSE_DOOR_H

#include "fs/clients/caller.h"
#include "fs/fuse/server.h"

/* Each returns whether it has taken the request over. */

/* Answers a CONNECT_IOCTL whose socket was out of reach. If no door can be made, `call` stands. */
bool door_open(fuse_req_t req, const struct connect_call *call, const struct caller *caller);

/* Answers a LOOKUP of a door's name, or with `binds` the MKNOD of our own bind(2). */
bool door_reply_entry(fuse_req_t req, const char *name, bool binds);

#endif
