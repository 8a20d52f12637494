/* The annex: threads of the library's that share a descriptor table of their own.
 *
 * A process's fcntl() locks on a file go when it closes any descriptor of that file. To the kernel
 * the owner of those locks is the descriptor table, so what is closed in the annex drops none. */
#ifndef GPU_ANNEX_H
#define GPU_ANNEX_H

#include <stdbool.h>

/* Starts it, unless this process has one. Sets the thread's message if it fails. */
int annex_start(void);

/* Never 0, and moves in the child of each fork, which inherits nothing of the annex. */
unsigned annex_generation(void);

bool annex_is_this_thread(void);

/* Calls `run` on a new thread, which starts with the caller's credentials, sandbox and table. */
int annex_call_on_new_thread(int (*run)(void *arg), void *arg);

/* The rest need it started. */

/* Has one of its threads call `run`, and returns the result. Calls may overlap, and block.
 * A thread that `run` starts belongs to the annex's table too. */
int annex_call(int (*run)(void *arg), void *arg);

/* Calls `run` on a new thread, which has the caller's credentials and sandbox, and an empty table
 * of its own. It may use the calls below, as the caller could. */
int annex_call_apart(int (*run)(void *arg), void *arg);

/* Each copies a descriptor into the other table, and returns its number there, or -errno. */
int annex_copy_in(int fd);
int annex_copy_out(int fd);

void annex_close(int fd);

#endif
