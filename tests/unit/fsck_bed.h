/* The sample volume on a test bed, and shorthand for damaging and checking it. */
#ifndef TESTS_UNIT_FSCK_BED_H
#define TESTS_UNIT_FSCK_BED_H

#include "mkfs/fsck/fsck.h"
#include "tests/unit/fs_bed.h"
#include "tests/unit/sample.h"

#define BED_NSMALL_FILES 300 /* enough for a tree of two levels */

/* Open and committed. Shape 0 is one member, and 1 is three with a metadata device. */
struct bed *bed_sample(int shape);

/* Frees the volume with no commit, and with no look at the orphans. */
void bed_drop(struct bed *bed);

/* sample_list() of the closed volume. */
char *bed_list(struct bed *bed, bool attributes);

struct bed_report {
	struct fsck_result result;
	int error;
	char text[1 << 16]; /* the first lines, and then any error */
};

enum bed_fsck_mode {
	BED_CHECK,
	BED_REPAIR,
	BED_RECOMPUTE
};

/* Runs fsck with --data on the closed volume. The report lasts until the next call. */
const struct bed_report *bed_fsck(struct bed *bed, enum bed_fsck_mode mode);

void expect_clean(struct bed *bed);

/* Every line of `listing` is in `original`, or has the words `unless`, which may be NULL. Returns
 * how many are in it. */
unsigned expect_lines_from(const char *listing, const char *original, const char *unless);

/* The blocks of the open volume's last commit. */
enum block_kind {
	KIND_LABEL,
	KIND_RECORD,
	KIND_SUMMARY,
	KIND_BITMAP,
	KIND_INNER_NODE,
	KIND_LEAF,
	KIND_CHECKSUMS,
	KIND_DATA,
	NKINDS,
};

struct block_map {
	struct {
		char *bytes;
		size_t len_bytes; /* of a checksum page, only entries that are in use */
	} spans[NKINDS][1024];
	size_t counts[NKINDS];
};

struct block_map *bed_map(struct bed *bed);

#endif
