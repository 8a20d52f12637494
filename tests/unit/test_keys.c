/* Key files, the wrap in the label, changing it across power cuts, and the memory that keys use. */
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/crypto/secret.h"
#include "tests/crash/rig.h"
#include "tests/unit/fsck_bed.h"

const char unit_name[] = "keys";

#define BYTES(literal) literal, sizeof(literal) - 1
#define CUTS_PER_MOMENT 12

static int read_key_file(const char *content, size_t len_bytes, struct user_key **out,
			 struct diag *diag)
{
	const char *path = unit_path("key");
	FILE *file = fopen(path, "we");

	ck_assert_ptr_nonnull(file);
	expect_eq(fwrite(content, 1, len_bytes, file), len_bytes);
	expect_ok(fclose(file));
	return user_key_read(path, out, diag);
}

static const struct {
	const char *file;
	size_t file_bytes;
	const char *key;
	size_t key_bytes;
	bool was_whole; /* version 1's mkfs wrapped the volume's key in the file as it is */
} key_files[] = {
	{ BYTES("open sesame"), BYTES("open sesame"), false },
	{ BYTES("open sesame\n"), BYTES("open sesame"), false },
	{ BYTES("open sesame\r\n"), BYTES("open sesame"), false },
	{ BYTES("\xef\xbb\xbfopen sesame\r\n\r\n"), BYTES("open sesame"), false },
	{ BYTES(" s\xc3\xa9same \xe2\x82\xac\t\xf0\x9f\x94\x91 \n"),
	  BYTES(" s\xc3\xa9same \xe2\x82\xac\t\xf0\x9f\x94\x91 "), false },
	{ BYTES("two\r\nlines\r\n"), BYTES("two\nlines"), false },
	{ BYTES("s\xe9same\r\n"), BYTES("s\xe9same"), false },
	{ BYTES("cl\xe9s"), BYTES("cl\xe9s"), false },
	{ BYTES("\xd0\xba\xd0\xbb\n"), BYTES("\xd0\xba\xd0\xbb"), false },
	{ BYTES("cl\xe9\r\n"), BYTES("cl\xe9"), true },
	{ BYTES("\x01key\n"), BYTES("\x01key"), true },
	{ BYTES("key\0\r\n"), BYTES("key\0"), true },
	{ BYTES("\x01\r\n\x02"), BYTES("\x01\n\x02"), true },
	{ BYTES("\xef\xbb\xbf\xffkey\n"), BYTES("\xffkey"), true },
	{ BYTES("cut \xe2\x82\n"), BYTES("cut \xe2\x82"), true },
	{ BYTES("\xff\xfe\x9b\x27\x01\n"), BYTES("\xff\xfe\x9b\x27\x01"), true },
};

START_TEST(a_key_file_loses_what_an_editor_adds)
{
	for (size_t i = 0; i < ARRAY_SIZE(key_files); i++) {
		struct user_key *key;

		expect_ok(read_key_file(key_files[i].file, key_files[i].file_bytes, &key, NULL));
		expect_eq(key->len_bytes, key_files[i].key_bytes);
		expect_ok(memcmp(key->bytes, key_files[i].key, key->len_bytes));
		user_key_free(key);
	}
}
END_TEST

START_TEST(a_key_file_opens_the_volume_that_version_1_made_with_it)
{
	bool whole = key_files[_i].was_whole;
	struct user_key *user = secret_alloc(sizeof(*user) + key_files[_i].file_bytes);
	struct fs_key *key, *found;
	struct bed *bed;

	user->len_bytes = whole ? key_files[_i].file_bytes : key_files[_i].key_bytes;
	memcpy(user->bytes, whole ? key_files[_i].file : key_files[_i].key, user->len_bytes);
	expect_ok(key_create(FS_CIPHER_AES_256_XTS, user, KEYS_CHEAP, &key, NULL));
	user_key_free(user);
	bed = bed_create((struct bed_shape){ .member_bytes = 16 * MIB, .key = key });
	bed_close(bed);

	expect_ok(read_key_file(key_files[_i].file, key_files[_i].file_bytes, &user, NULL));
	expect_ok(key_unwrap(bed->devs, 1, user, &found, NULL));
	bed->options.key = found;
	bed_finish(bed);
	user_key_free(user);
	key_free(found);
	key_free(key);
}
END_TEST

START_TEST(a_key_file_is_taken_whole_up_to_its_limit)
{
	static char content[USER_KEY_MAX_BYTES + 1];
	struct user_key *key;
	struct diag diag;

	unit_pattern(content, sizeof(content), 0, 1);
	expect_ok(read_key_file(content, USER_KEY_MAX_BYTES, &key, NULL));
	expect_eq(key->untrimmed->len_bytes, USER_KEY_MAX_BYTES);
	expect_ok(memcmp(key->untrimmed->bytes, content, USER_KEY_MAX_BYTES));
	user_key_free(key);
	expect_eq(read_key_file(content, sizeof(content), &key, &diag), -EFBIG);
	expect_eq(user_key_read("/dev/zero", &key, &diag), -EFBIG);
	expect_eq(read_key_file(BYTES("\r\n"), &key, &diag), -EINVAL);
	expect_text(diag.text, "is empty");
}
END_TEST

static int unwrap(struct block_dev *const *devs, size_t ndevs, const char *passphrase,
		  struct fs_key **out, struct diag *diag)
{
	struct user_key *user = keys_passphrase(passphrase);
	int err = key_unwrap(devs, ndevs, user, out, diag);

	secret_free(user);
	return err;
}

START_TEST(every_byte_of_the_wrap_is_checked_and_its_cost_is_bounded)
{
	struct fs_key *key = keys_create(FS_CIPHER_AES_256_XTS, "right"), *found;
	struct bed *bed = bed_create((struct bed_shape){ .member_bytes = 16 * MIB, .key = key });
	struct disk_label good, label;
	struct diag diag;

	bed_close(bed);
	expect_eq(label_read(bed->devs[0], &good, NULL), HEADER_COPIES);
	for (size_t byte = 0; byte < sizeof(good.key_wrap); byte++) {
		label = good;
		/* Gives the other cipher, and a cost that is either small or out of bounds. */
		((uint8_t *)&label.key_wrap)[byte] ^= byte == 14 ? 0x80 : 3;
		expect_ok(label_write(bed->devs[0], &label));
		expect(unwrap(bed->devs, 1, "right", &found, &diag) < 0);
		if (byte >= 1 && byte <= 7)
			expect_text(diag.text, "upgrade it");
		else if ((byte >= 9 && byte <= 11) || byte == 14 || byte == 15)
			expect_text(diag.text, "impossible cost");
		else
			expect_text(diag.text, "wrong key");
	}
	expect_ok(label_write(bed->devs[0], &good));
	bed_finish(bed);
	key_free(key);
}
END_TEST

START_TEST(a_volume_opens_only_with_its_own_key_and_a_refusal_writes_nothing)
{
	struct fs_key *key = keys_create(FS_CIPHER_AES_128_XTS, "same");
	struct fs_key *other = keys_create(FS_CIPHER_AES_128_XTS, "same");
	struct bed *bed = bed_create((struct bed_shape){ .member_bytes = 16 * MIB, .key = key });
	uint64_t ino = bed_file(bed, "f", MIB + 13, 1), nchanges;

	bed_close(bed);
	nchanges = memdev_nchanges(bed->mems[0]);
	bed->options.key = NULL;
	expect_eq(fs_open(bed->devs, 1, &bed->options, &bed->fs, NULL), -ENOKEY);
	expect_eq(bed_fsck(bed, BED_REPAIR)->error, -ENOKEY);
	bed->options.key = other;
	expect_eq(fs_open(bed->devs, 1, &bed->options, &bed->fs, NULL), -EKEYREJECTED);
	expect_eq(bed_fsck(bed, BED_REPAIR)->error, -EKEYREJECTED);
	expect_eq(fs_grow(bed->devs, 1, other, NULL, NULL), -EKEYREJECTED);
	expect_eq(memdev_nchanges(bed->mems[0]), nchanges);
	bed->options.key = key;
	bed_open(bed);
	bed_expect(bed, ino, 0, MIB + 13, 1);
	bed_finish(bed);
	key_free(other);
	key_free(key);
}
END_TEST

static const char *const passphrases[] = { "first", "second", "third" };

/* Returns which passphrase opens the volume. Exactly one must, and the volume must be clean. */
static size_t find_passphrase(struct rig *rig, struct fs_key **key)
{
	struct fsck_result result;
	size_t which = 0, nright = 0;

	for (size_t i = 0; i < ARRAY_SIZE(passphrases); i++) {
		int err = unwrap(rig->devs, rig->ndevs, passphrases[i], key, NULL);

		expect(!err || err == -EKEYREJECTED);
		which = err ? which : i;
		nright += !err;
	}
	expect_eq(nright, 1);
	expect_ok(fsck_run(rig->devs, rig->ndevs, &(struct fsck_options){ .key = *key }, &result,
			   NULL));
	expect_eq(result.nfound, 0);
	return which;
}

static void expect_mount_to_finish_the_change(struct rig *rig, const struct fs_key *key)
{
	struct fs_options options = { .cache_bytes = FS_MIN_CACHE_BYTES, .key = key };
	struct disk_label label;
	struct fs *fs;

	expect_ok(fs_open(rig->devs, rig->ndevs, &options, &fs, NULL));
	expect_ok(fs_close(fs));
	for (unsigned i = 0; i < rig->ndevs; i++)
		expect_eq(label_read(rig->devs[i], &label, NULL), HEADER_COPIES);
}

/* Changes to passphrase `to`, cuts the power at every moment of that, and goes on from there. */
static void cut_everywhere(struct rig *rig, size_t to, uint64_t *rng)
{
	struct user_key *user = keys_passphrase(passphrases[to]);
	size_t start = rig_clock(rig), from;
	struct rig_tally tally = { 0 };
	struct fs_key *key;

	from = find_passphrase(rig, &key);
	expect_ok(key_rewrap(rig->devs, rig->ndevs, key, user, KEYS_CHEAP, NULL));
	key_free(key);
	secret_free(user);
	for (size_t clock = start; clock <= rig_clock(rig); clock++) {
		for (int i = 0; i < (to == 1 ? CUTS_PER_MOMENT : 1); i++) {
			struct rig *cut = rig_cut(rig, clock, rng, &tally);
			size_t found = find_passphrase(cut, &key);

			expect(found == to || (found == from && clock < rig_clock(rig)));
			if (to == 1 && i % 4 == 0)
				cut_everywhere(cut, 2, rng);
			else
				expect_mount_to_finish_the_change(cut, key);
			key_free(key);
			rig_destroy(cut);
		}
	}
	expect(to != 1 || (tally.nlost && tally.nkept && tally.ntorn));
}

START_TEST(a_power_cut_in_a_change_of_key_leaves_the_old_key_or_the_new)
{
	static const unsigned shapes[][2] = { { 1, 0 }, { 3, 0 }, { 2, 1 } };
	struct rig *rig = rig_create(shapes[_i][0] + shapes[_i][1]);
	struct fs_key *key = keys_create(FS_CIPHER_AES_256_XTS, passphrases[0]);
	struct fs_format_options options = {
		.meta = shapes[_i][1] ? rig->devs[shapes[_i][0]] : NULL,
		.key = key,
	};
	uint64_t rng = _i;

	expect_ok(fs_format(rig->devs, shapes[_i][0], &options, NULL, NULL));
	cut_everywhere(rig, 1, &rng);
	key_free(key);
	rig_destroy(rig);
}
END_TEST

START_TEST(a_secret_is_zeroed_when_freed_and_is_not_inherited)
{
	static const char zeros[64];
	char *secret = secret_alloc(sizeof(zeros));
	int status;
	pid_t child;

	memset(secret, 1, sizeof(zeros));
	child = fork();
	if (!child) {
		bool blank = memcmp(secret, zeros, sizeof(zeros)) == 0;

		secret_free(secret); /* its page is not locked here, so it must not be used again */
		_exit(!blank || secret_alloc(sizeof(zeros)) == secret);
	}
	expect_eq(waitpid(child, &status, 0), child);
	expect_eq(status, 0);
	secret_free(secret); /* its page stays */
	expect_ok(memcmp(secret, zeros, sizeof(zeros)));
}
END_TEST

START_TEST(a_child_does_not_inherit_a_key_that_is_in_use)
{
	static char plain[CIPHER_BLOCK_BYTES], before[sizeof(plain)], after[sizeof(plain)];
	struct fs_key *key = keys_create(_i, "test");
	struct cipher *cipher = key_cipher(key, 2, CIPHER_ENCRYPT);
	int status;
	pid_t child;

	expect_ok(cipher_run(cipher, 0, before, plain, 1));
	child = fork();
	if (!child)
		_exit(!cipher_run(cipher, 0, after, plain, 1) &&
		      memcmp(before, after, sizeof(plain)) == 0);
	expect_ok(cipher_run(cipher, 0, after, plain, 1));
	expect_eq(waitpid(child, &status, 0), child);
	expect_eq(status, 0);
	expect_ok(memcmp(before, after, sizeof(plain)));
	cipher_put(cipher);
	key_free(key);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_key_file_loses_what_an_editor_adds);
	tcase_add_loop_test(tests, a_key_file_opens_the_volume_that_version_1_made_with_it, 0,
			    ARRAY_SIZE(key_files));
	tcase_add_test(tests, a_key_file_is_taken_whole_up_to_its_limit);
	tcase_add_test(tests, every_byte_of_the_wrap_is_checked_and_its_cost_is_bounded);
	tcase_add_test(tests, a_volume_opens_only_with_its_own_key_and_a_refusal_writes_nothing);
	tcase_add_loop_test(tests, a_power_cut_in_a_change_of_key_leaves_the_old_key_or_the_new, 0,
			    3);
	tcase_add_test(tests, a_secret_is_zeroed_when_freed_and_is_not_inherited);
	tcase_add_loop_test(tests, a_child_does_not_inherit_a_key_that_is_in_use,
			    FS_CIPHER_AES_256_XTS, FS_CIPHER_AES_128_XTS + 1);
}
