/* The images of each format version in tests/data, which every later one must open whole. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/secret.h"
#include "tests/unit/fsck_bed.h"

const char unit_name[] = "images";

#define IMAGE_BYTES (16 * MIB)

static const struct {
	const char *label;
	const char *images[3];
	const char *passphrase;
} volumes[] = {
	{ "single", { "single" }, NULL },
	{ "striped", { "member1", "meta", "member0" }, NULL },
	{ "encrypted", { "encrypted" }, "sample passphrase" },
};

/* Reads a file of tests/data through `program`. Tests run from the top of the source tree. */
static size_t load(int version, const char *program, const char *name, const char *suffix,
		   char *buf, size_t size_bytes)
{
	char command[128];
	size_t len_bytes;
	FILE *pipe;

	snprintf(command, sizeof(command), "%s tests/data/v%d/%s.%s", program, version, name,
		 suffix);
	pipe = popen(command, "re");
	ck_assert_ptr_nonnull(pipe);
	len_bytes = fread(buf, 1, size_bytes, pipe);
	expect_ok(pclose(pipe));
	return len_bytes;
}

static struct bed *load_volume(int version, int index)
{
	struct bed *bed = calloc(1, sizeof(*bed));

	ck_assert_ptr_nonnull(bed);
	for (; bed->ndevs < 3 && volumes[index].images[bed->ndevs]; bed->ndevs++) {
		const char *name = volumes[index].images[bed->ndevs];
		struct memdev *mem = memdev_create(name, IMAGE_BYTES, 0);

		expect_eq(load(version, "gzip -dc", name, "img.gz", mem->bytes, IMAGE_BYTES),
			  IMAGE_BYTES);
		bed->mems[bed->ndevs] = mem;
		bed->devs[bed->ndevs] = &mem->dev;
	}
	if (volumes[index].passphrase) {
		static struct fs_key *key;
		struct user_key *user = keys_passphrase(volumes[index].passphrase);

		expect_ok(key_unwrap(bed->devs, bed->ndevs, user, &key, NULL));
		secret_free(user);
		bed->options.key = key;
	}
	return bed;
}

static void expect_listing(struct bed *bed, const char *manifest)
{
	char *listing = bed_list(bed, true);

	expect_lines_from(listing, manifest, NULL);
	expect_ok(strcmp(listing, manifest));
	free(listing);
}

static int note_types(void *ctx, const struct btree_visit *visit)
{
	for (unsigned slot = 0; !visit->level && slot < visit->node->nitems; slot++)
		*(unsigned *)ctx |= 1U << visit->node->items[slot].type;
	return 0;
}

START_TEST(a_volume_of_any_version_is_clean_and_reads_as_its_manifest_says)
{
	static char manifest[1 << 16];
	int version = 1 + _i / (int)ARRAY_SIZE(volumes), index = _i % (int)ARRAY_SIZE(volumes);
	struct bed *bed = load_volume(version, index);
	struct fs_device_info device;
	struct fs_info info;
	uint64_t ninodes;
	unsigned types = 0;

	manifest[load(version, "cat", volumes[index].label, "manifest", manifest,
		      sizeof(manifest) - 1)] = 0;
	expect_clean(bed);
	ninodes = bed_fsck(bed, BED_CHECK)->result.ninodes;
	expect_listing(bed, manifest);
	expect_eq(bed_nchanges(bed), 0);
	expect_ok(fs_identify(bed->devs[0], &device, NULL));
	expect_eq(device.version, version);

	bed_open(bed);
	fs_get_info(bed->fs, &info);
	ck_assert_str_eq(info.label, volumes[index].label);
	for (unsigned i = 0; i < bed->ndevs; i++) {
		expect_ok(fs_identify(bed->devs[i], &device, NULL));
		expect(device.version == FORMAT_VERSION && device.has_tail);
	}
	fs_lock(bed->fs);
	expect_ok(btree_walk(&bed->fs->tree, note_types, &types));
	fs_unlock(bed->fs);
	expect_eq(types, (2U << ITEM_ORPHAN) - (1U << ITEM_INODE));
	bed_close(bed); /* which finishes the orphans */

	expect_clean(bed);
	expect_eq(bed_fsck(bed, BED_CHECK)->result.ninodes, ninodes - 1);
	expect_listing(bed, manifest);
	bed_open(bed);
	bed_file(bed, "new", MIB, 1);
	bed_finish(bed);
}
END_TEST

START_TEST(fsck_refuses_an_unknown_feature_by_name)
{
	struct bed *bed = load_volume(1, 0);
	struct disk_label label;

	expect_eq(label_read(bed->devs[0], &label, NULL), HEADER_COPIES);
	label.ro_compat = 1 << 5;
	expect_ok(label_write(bed->devs[0], &label));
	expect_clean(bed);
	expect_text(bed_fsck(bed, BED_REPAIR)->text, "unknown feature 'ro_compat bit 5'");
	label.incompat = 1 << 9;
	expect_ok(label_write(bed->devs[0], &label));
	expect_text(bed_fsck(bed, BED_CHECK)->text, "unknown feature 'incompat bit 9'");
	bed_destroy(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_volume_of_any_version_is_clean_and_reads_as_its_manifest_says,
			    0, FORMAT_VERSION * ARRAY_SIZE(volumes));
	tcase_add_test(tests, fsck_refuses_an_unknown_feature_by_name);
}
