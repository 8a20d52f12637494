/* Which files a client may find and install by name. */
#include "tests/unit/clients_bed.h"

static struct attach_token template_token(uint64_t dir, uint64_t age_ns)
{
	struct attach_reply attach;

	clients_attach_template(clients, dir, &(struct fs_new){ S_IFREG | 0666, 022, 7, .gid = 8 },
				now_ns() - age_ns, &attach);
	return attach.token;
}

static int install(struct attach_token token, uint32_t id, const char *name)
{
	char following[64] = "x";

	strcat(following, name);
	raw_pack(
		&raw,
		(struct proto_piece){ token, 0, id,
				      .flags = WHOLE_OFFER | PROTO_PIECE_LEASE | PROTO_PIECE_TAIL },
		following, strlen(following));
	return raw_send_pieces(&raw, PROTO_INSTALL);
}

static uint32_t take_new(uint64_t dir)
{
	expect_ok(raw_take(&raw, PROTO_LEASE_WRITE,
			   (struct proto_want){ template_token(dir, 0), 0, .len_bytes = 1 }));
	return raw.granted.id;
}

START_TEST(a_new_file_is_installed_only_in_the_folder_of_a_fresh_template)
{
	uint64_t dir = bed_make(bed, FS_ROOT_INO, "dir", S_IFDIR | 0755);
	struct attach_reply folder;
	struct attach_token before;
	uint32_t id;

	expect_ok(raw_set_up(&raw, mine));
	clients_attach_folder(clients, dir, 0, &folder);
	expect_eq(raw_take(&raw, PROTO_LEASE_WRITE,
			   (struct proto_want){ folder.token, 0, .len_bytes = 1 }),
		  -EBADF);
	expect_eq(raw_take(&raw, PROTO_LEASE_CURRENT,
			   (struct proto_want){ .token = template_token(dir, 0) }),
		  -EBADF);
	expect_ok(reserve(O_RDWR, 0, 1));
	expect_eq(install(template_token(dir, 0), raw.granted.id, "old"), -EINVAL);
	expect_eq(install(template_token(dir, 0), take_new(dir), "../out"), -EINVAL);
	id = take_new(dir);
	expect_eq(install(folder.token, id, "new"), -EINVAL);
	expect_eq(install(template_token(FS_ROOT_INO, 0), id, "new"), -EINVAL);
	expect_eq(install(template_token(dir, 11 * NS_PER_S), id, "new"), -ESTALE);
	before = template_token(dir, 0);
	clients_revoke_folder(clients, dir);
	expect_eq(install(before, id, "new"), -ESTALE);
	expect_eq(install(template_token(dir, NS_PER_S), id, "new"), -ESTALE);
	expect_ok(install(template_token(dir, 0), id, "new"));
	expect_eq(install(template_token(dir, 0), id, "again"), -EINVAL);
	expect_eq(bed_stat(bed, bed_find(bed, dir, "new")).st_mode, S_IFREG | 0644);
	expect_eq(bed_stat(bed, bed_find(bed, dir, "new")).st_uid, 7);
}
END_TEST

START_TEST(a_file_that_the_kernel_knows_is_not_replaced_and_a_parked_one_goes_with_its_client)
{
	struct stat known;
	char parked[32];

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(fs_lookup(bed->fs, FS_ROOT_INO, "secret", &known));
	expect_ok(install(template_token(FS_ROOT_INO, 0), take_new(FS_ROOT_INO), "secret"));
	snprintf(parked, sizeof(parked), PROTO_PARKED_NAME, raw.offered.parked_ino);
	expect_eq(bed_find(bed, FS_ROOT_INO, "secret"), known.st_ino);
	expect_eq(bed_find(bed, FS_ROOT_INO, parked), raw.offered.parked_ino);
	raw_close(&raw);
	expect(raw_await_nothing_held(clients));
	expect_eq(bed_find(bed, FS_ROOT_INO, parked), 0);
	fs_forget(bed->fs, known.st_ino, 1);
	expect_ok(raw_connect(&raw, clients));
}
END_TEST

START_TEST(a_name_is_found_only_where_the_permission_is_plain)
{
	static const struct {
		mode_t dir, file;
		uid_t uid;
		int err;
	} cases[] = {
		{ 0700, 0400, 0, 0 },       { 0700, 0244, 0, -EACCES }, { 0655, 0644, 0, -EACCES },
		{ 0711, 0644, 5, 0 },       { 0711, 0604, 5, -EACCES }, { 0711, 0640, 5, -EACCES },
		{ 0701, 0644, 5, -EACCES },
	};
	struct attach_reply folder;

	expect_ok(raw_set_up(&raw, mine));
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		expect_ok(fs_setattr(bed->fs, FS_ROOT_INO,
				     &(struct stat){ .st_mode = cases[i].dir },
				     FS_SET_MODE | FS_SET_UID, NULL));
		expect_ok(fs_setattr(bed->fs, mine, &(struct stat){ .st_mode = cases[i].file },
				     FS_SET_MODE | FS_SET_UID, NULL));
		clients_attach_folder(clients, FS_ROOT_INO, cases[i].uid, &folder);
		strcpy(raw.shared->transfer.take.names[0], "mine");
		expect_eq(raw_take(&raw, PROTO_LEASE_SNAPSHOT,
				   (struct proto_want){ folder.token, 0, .len_bytes = 1 }),
			  cases[i].err);
	}
}
END_TEST

const char unit_name[] = "names of clients";

void unit_add_tests(TCase *tests)
{
	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_test(tests, a_new_file_is_installed_only_in_the_folder_of_a_fresh_template);
	tcase_add_test(
		tests,
		a_file_that_the_kernel_knows_is_not_replaced_and_a_parked_one_goes_with_its_client);
	tcase_add_test(tests, a_name_is_found_only_where_the_permission_is_plain);
}
