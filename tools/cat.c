/* gpunvme cat: copies a file to standard output, through a queue pair. */
#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/units.h"
#include "common/util.h"
#include "gpunvme.h"
#include "tools/commands.h"

#define CHUNK_BYTES (16 * MIB)

struct range {
	uint64_t off_bytes;
	uint64_t len_bytes;
};

static int write_all(const char *buf, size_t len_bytes)
{
	while (len_bytes) {
		ssize_t written = write(STDOUT_FILENO, buf, len_bytes);

		if (written < 0 && errno != EINTR)
			return command_fail(EXIT_FAILURE, "standard output: %m");
		buf += MAX(written, 0);
		len_bytes -= (size_t)MAX(written, 0);
	}
	return 0;
}

static int copy_out(gnv_file *file, const char *path, uint64_t off_bytes, uint64_t len_bytes)
{
	size_t chunk_bytes = MIN(CHUNK_BYTES, round_up((uint64_t)MAX(gnv_size(file), 1), 4 * KIB));
	int status = 0;
	void *buf;

	if (gnv_mem_alloc(file, chunk_bytes, GNV_MEMORY_HOST, &buf))
		return command_fail(EXIT_FAILURE, "%s: %s", path, gnv_last_error());
	while (len_bytes && !status) {
		/* After a ragged start, every chunk is whole blocks, and lands in place. */
		size_t want = MIN(len_bytes, chunk_bytes - off_bytes % (4 * KIB));
		ssize_t got = gnv_pread(file, buf, want, (off_t)off_bytes);

		if (got < 0)
			status = command_fail(EXIT_FAILURE, "%s: %s", path, gnv_last_error());
		if (got <= 0)
			break;
		status = write_all(buf, (size_t)got);
		off_bytes += (uint64_t)got;
		len_bytes -= (uint64_t)got;
	}
	gnv_mem_free(buf);
	return status;
}

static int take_option(int option, void *ctx)
{
	struct range *range = ctx;
	struct diag diag;
	int err = option == 'o' ? units_parse_size("--offset", optarg, &range->off_bytes, &diag)
				: units_parse_size("--length", optarg, &range->len_bytes, &diag);

	return err ? command_fail(EXIT_USAGE, "%s", diag.text) : 0;
}

int command_cat(int argc, char **argv)
{
	static const struct option options[] = {
		{ "offset", required_argument, NULL, 'o' },
		{ "length", required_argument, NULL, 'l' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	static const struct command_syntax syntax = { options, "file", take_option };
	struct range range = { .len_bytes = UINT64_MAX };
	const char *path;
	gnv_file *file;
	int status = command_parse(argc, argv, &syntax, &range, &path);

	if (!path)
		return status;
	if (gnv_open(path, O_RDONLY, 0, &file))
		return command_fail(EXIT_FAILURE, "%s", gnv_last_error());
	status = copy_out(file, path, range.off_bytes, range.len_bytes);
	gnv_close(file);
	return status;
}
