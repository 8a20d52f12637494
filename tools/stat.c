/* gpunvme stat */
#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpunvme.h"
#include "tools/commands.h"
#include "tools/json.h"

static json_t *describe(gnv_file *file, const char *path)
{
	struct gnv_volume_stats stats = { .size = sizeof(stats) };
	json_t *report = json_pack("{so sI ss so}", "file", json_text(path), "size",
				   (json_int_t)gnv_size(file), "path", gnv_path_name(file),
				   "reason", json_text(gnv_path_reason(file)));

	if (gnv_get_volume_stats(file, &stats))
		return report;
#define ADD(field) json_object_set_new(report, #field, json_integer((json_int_t)stats.field))
	ADD(connections);
	ADD(leases);
	ADD(queues);
	ADD(mappings);
	ADD(proxy_blocks);
	ADD(daemon_commands);
	ADD(resets);
	return report;
}

int command_stat(int argc, char **argv)
{
	const char *path;
	gnv_file *file;
	json_t *report;
	bool as_json;
	int status = command_parse_report(argc, argv, &as_json, &path);

	if (!path)
		return status;
	if (gnv_open(path, O_RDONLY, 0, &file))
		return command_fail(EXIT_FAILURE, "%s", gnv_last_error());
	report = describe(file, path);
	gnv_close(file);
	if (!report)
		return command_fail(EXIT_FAILURE, "out of memory");
	json_print(report, as_json);
	json_decref(report);
	return 0;
}
