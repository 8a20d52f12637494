/* Finds out whether a thread is in a Landlock sandbox. */
#ifndef GPU_HOST_LANDLOCK_H
#define GPU_HOST_LANDLOCK_H

#include <stdbool.h>

/* It does not look unless the thread has no_new_privs, which all but a privileged sandbox must set.
 * Nor does it under a seccomp filter, which might kill the process for the look. */
bool landlock_confines_thread(void);

#endif
