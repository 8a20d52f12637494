/* bench_register FILE [CYCLES]: what a handle costs a client that registers one for each read. */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "gpu/cufile/api.h"

#define READ_BYTES 4096

/* Returns the time of one cycle, which reads `nreads` times. */
static double cycle_us(int fd, unsigned long ncycles, unsigned nreads)
{
	struct dropin_descriptor descriptor = { .type = DROPIN_TYPE_FD, .fd = fd };
	uint64_t start_ns = now_ns();
	char buf[READ_BYTES];

	for (unsigned long i = 0; i < ncycles; i++) {
		void *handle;

		if (cuFileHandleRegister(&handle, &descriptor).code)
			err(1, "cuFileHandleRegister");
		for (unsigned j = 0; j < nreads; j++)
			if (cuFileRead(handle, buf, sizeof(buf), 0, 0) != sizeof(buf))
				errx(1, "cannot read %d bytes", READ_BYTES);
		cuFileHandleDeregister(handle);
	}
	return (double)(now_ns() - start_ns) / 1e3 / (double)ncycles;
}

int main(int argc, char **argv)
{
	unsigned long ncycles = argc == 3 ? strtoul(argv[2], NULL, 10) : 5000;
	int fd;

	if (argc < 2 || argc > 3 || !ncycles)
		errx(2, "usage: bench_register FILE [CYCLES]");
	fd = open(argv[1], O_RDONLY);
	if (fd < 0)
		err(1, "%s", argv[1]);
	printf("the first handle, and a read: %.0f us\n", cycle_us(fd, 1, 1));
	printf("register and deregister: %.1f us\n", cycle_us(fd, ncycles, 0));
	printf("with a read between: %.1f us\n", cycle_us(fd, ncycles, 1));
	printf("a read alone: %.1f us\n", cycle_us(fd, 1, (unsigned)ncycles) / (double)ncycles);
}
