/* Fills a new volume with the sample, leaves it as a crash would, and prints its manifest. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/core/open.h"
#include "fs/core/volume/key.h"
#include "fs/core/volume/owner.h"
#include "tests/unit/sample.h"

static int fill(struct fs_devices *devices, const struct fs_key *key, unsigned nsmall_files,
		struct diag *diag)
{
	struct fs *fs;
	int err = fs_open(devices->devs, devices->count, &(struct fs_options){ .key = key }, &fs,
			  diag);

	if (err)
		return err;
	err = sample_populate(fs, nsmall_files) ?: sample_leave_orphans(fs);
	if (!err) {
		char *manifest = sample_list(fs, true);

		fputs(manifest, stdout);
		free(manifest);
	}
	owner_release(fs->vol.owner); /* so that the image names no host */
	fs_free(fs);
	return err ? diag_set(diag, err, "cannot fill the volume: %s", strerror(-err)) : 0;
}

int main(int argc, char **argv)
{
	struct fs_devices devices = { 0 };
	struct fs_key *key = NULL;
	struct diag diag;
	int err;

	if (argc < 3) {
		fputs("usage: [KEY_FILE=FILE] generate SMALL_FILES DEV... >MANIFEST\n", stderr);
		return EXIT_FAILURE;
	}
	err = fs_devices_open((const char *const *)argv + 2, argc - 2, BLOCK_OPEN_WRITE, &devices,
			      &diag);
	err = err ?: key_obtain(&devices, getenv("KEY_FILE"), "$KEY_FILE", &key, &diag);
	err = err ?: fill(&devices, key, strtoul(argv[1], NULL, 10), &diag);
	key_free(key);
	fs_devices_close(&devices);
	if (err)
		fprintf(stderr, "generate: %s\n", diag.text);
	return err ? EXIT_FAILURE : EXIT_SUCCESS;
}
