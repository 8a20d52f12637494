/* Reads a file with gnv_pread(), and compares it with another that stdio reads. */
#include <gpunvme.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WINDOW (64 << 20)

static void require(int ok, const char *what, const char *why)
{
	if (!ok) {
		fprintf(stderr, "read_file: %s: %s\n", what, why);
		exit(1);
	}
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	static char got[WINDOW], want[WINDOW];
	double elapsed = 0;
	gnv_file *file;
	off_t off = 0;
	FILE *plain;
	ssize_t n;

	require(argc == 3, "usage", "read_file FILE ORIGINAL");
	plain = fopen(argv[2], "rb");
	require(plain != NULL, argv[2], "cannot open it");
	require(gnv_open(argv[1], O_RDONLY, 0, &file) == 0, "gnv_open", gnv_last_error());
	printf("host call, path %s (%s)\n", gnv_path_name(file), gnv_path_reason(file));
	memset(got, 0, WINDOW); /* so that page faults are not timed */
	do {
		elapsed -= seconds();
		n = gnv_pread(file, got, WINDOW, off);
		elapsed += seconds();
		require(n >= 0, "gnv_pread", gnv_last_error());
		require(fread(want, 1, WINDOW, plain) == (size_t)n && !memcmp(got, want, (size_t)n),
			argv[1], "differs from the original");
		off += n;
	} while (n == WINDOW);
	printf("%lld bytes match, at %.0f MB/s\n", (long long)off, (double)off / elapsed / 1e6);
	fclose(plain);
	return gnv_close(file);
}
