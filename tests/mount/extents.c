/* Prints how many extents each named file has, for the scale benchmark.
 *
 * usage: extents IMAGE NAME...    (names in the root of an image that is not mounted) */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "fs/core/data/lease.h"
#include "fs/core/fs.h"

static int print_count(struct fs *fs, const char *name, struct diag *diag)
{
	struct lease *lease;
	struct stat st;
	int err = fs_lookup(fs, FS_ROOT_INO, name, &st);

	if (!err)
		err = lease_take(fs, st.st_ino, 0, UINT64_MAX, NULL, NULL, &lease);
	if (err)
		return diag_set(diag, err, "%s: %s", name, strerror(-err));
	printf("%" PRIu64 "\n", lease->nextents);
	lease_put(fs, lease);
	return 0;
}

int main(int argc, char **argv)
{
	const struct fs_options options = { .read_only = true };
	struct diag diag = { "usage: extents IMAGE NAME..." };
	struct block_dev *dev = NULL;
	struct fs *fs;
	int err = argc < 3 || block_open(argv[1], 0, &dev, &diag) ||
		  fs_open(&dev, 1, &options, &fs, &diag);

	if (!err) {
		for (int i = 2; i < argc && !err; i++)
			err = print_count(fs, argv[i], &diag);
		fs_close(fs);
	}
	block_close(dev);
	if (err)
		fprintf(stderr, "%s\n", diag.text);
	return err != 0;
}
