/* fork_storm FILE: forks children that read FILE, while a thread keeps the library's locks busy.
 * It links no CUDA, as most programs that fork workers have not loaded it. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gpunvme.h"

#define NFORKS 400
#define NRANGES 64
#define HANG_SECONDS 30

static gnv_file *file;
static atomic_bool stopping;

static void *keep_reading(void *unused)
{
	static char bytes[NRANGES];
	struct gnv_range ranges[NRANGES];

	for (int i = 0; i < NRANGES; i++)
		ranges[i] = (struct gnv_range){ &bytes[i], 1, i, 0 };
	while (!stopping)
		gnv_pread_ranges(file, ranges, NRANGES);
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t thread;
	int status = 0;
	char byte;

	if (argc != 2 || gnv_open(argv[1], O_RDONLY, 0, &file) ||
	    pthread_create(&thread, NULL, keep_reading, NULL))
		return 2;
	for (int i = 0; i < NFORKS && !status; i++) {
		if (!fork()) {
			alarm(HANG_SECONDS);
			_exit(gnv_pread(file, &byte, 1, 0) != 1);
		}
		wait(&status);
	}
	stopping = true;
	pthread_join(thread, NULL);
	if (status)
		fprintf(stderr, "fork_storm: a child ended with status %#x\n", status);
	return status != 0;
}
