/* Sizes and messages, as people type and read them. */
#include <errno.h>
#include <string.h>

#include "common/units.h"
#include "common/util.h"
#include "tests/unit/unit.h"

static const struct {
	const char *text;
	uint64_t size_bytes;
} sizes[] = {
	{ "0", 0 },
	{ "4096", 4096 },
	{ "010", 10 },
	{ "4G", 4 * GIB },
	{ "4g", 4 * GIB },
	{ "4GiB", 4 * GIB },
	{ "4gb", 4 * GIB },
	{ " 4 GiB\r\n", 4 * GIB },
	{ "1.5T", 3 * TIB / 2 },
	{ ".5k", 512 },
	{ "512B", 512 },
	{ "0.3k", 307 },
	{ "7E", UINT64_C(7) << 60 },
	{ "9223372036854775807", INT64_MAX },
	{ "1.00000000000000000000000000000000000000000001M", MIB },
};

START_TEST(a_size_is_read_in_any_usual_spelling)
{
	uint64_t size_bytes;

	ck_assert_int_eq(units_parse_size("--size", sizes[_i].text, &size_bytes, NULL), 0);
	ck_assert_uint_eq(size_bytes, sizes[_i].size_bytes);
}
END_TEST

static const char *const not_sizes[] = { "",    "G",     ".",     "-1",    "+1",  "1,5G", "1.024",
					 "1e9", "0x100", "4GiBs", "4 G B", "4iB", "nan",  "1 000" };
static const char *const too_large[] = { "8E", "9223372036854775808", "18446744073709551617",
					 "999999999999999999999999999999999999999999999E" };

START_TEST(what_is_no_size_is_quoted_back)
{
	struct diag diag;
	uint64_t size_bytes;

	ck_assert_int_eq(units_parse_size("--size", not_sizes[_i], &size_bytes, &diag), -EINVAL);
	ck_assert_ptr_eq(strstr(diag.text, "--size: '"), diag.text);
	ck_assert_ptr_nonnull(strstr(diag.text, not_sizes[_i]));
}
END_TEST

START_TEST(a_size_never_wraps)
{
	uint64_t size_bytes;

	ck_assert_int_eq(units_parse_size("--size", too_large[_i], &size_bytes, NULL), -ERANGE);
}
END_TEST

START_TEST(a_size_is_printed_in_its_largest_unit)
{
	ck_assert_str_eq(units_size(1023).text, "1023 B");
	ck_assert_str_eq(units_size(4 * GIB).text, "4 GiB");
	ck_assert_str_eq(units_size(3 * TIB / 2).text, "1.5 TiB");
	ck_assert_str_eq(units_size(UINT64_MAX).text, "16 EiB");
}
END_TEST

START_TEST(a_message_stays_one_line_and_may_quote_itself)
{
	struct diag diag;
	char small[6];

	ck_assert_int_eq(diag_set(&diag, -EIO, "%s", "a\nb\033[2J\xc3\xa9"), -EIO);
	diag_format(&diag, "file: %s", diag.text);
	ck_assert_str_eq(diag.text, "file: a\\x0ab\\x1b[2J\xc3\xa9");
	ck_assert_str_eq(diag_escape(small, sizeof(small), "ab\ncd"), "ab");
}
END_TEST

const char unit_name[] = "units";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_size_is_read_in_any_usual_spelling, 0, ARRAY_SIZE(sizes));
	tcase_add_loop_test(tests, what_is_no_size_is_quoted_back, 0, ARRAY_SIZE(not_sizes));
	tcase_add_loop_test(tests, a_size_never_wraps, 0, ARRAY_SIZE(too_large));
	tcase_add_test(tests, a_size_is_printed_in_its_largest_unit);
	tcase_add_test(tests, a_message_stays_one_line_and_may_quote_itself);
}
