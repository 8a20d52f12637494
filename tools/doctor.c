/* gpunvme doctor: what stands between this machine and the direct path, and how to remove it. */
#include "tools/doctor.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/diag.h"
#include "tools/bind.h"
#include "tools/commands.h"
#include "tools/json.h"

static const char *const verdict_names[] = { "ok", "note", "limit", "fail" };

void doctor_report(struct doctor *doctor, const char *check, enum verdict verdict, const char *fix,
		   const char *format, ...)
{
	struct diag raw, detail, advice;
	va_list args;

	va_start(args, format);
	vsnprintf(raw.text, sizeof(raw.text), format, args);
	va_end(args);
	diag_escape(detail.text, sizeof(detail.text), raw.text);
	diag_escape(advice.text, sizeof(advice.text), fix ? fix : "");
	doctor->counts[verdict]++;
	if (doctor->report) {
		json_array_append_new(json_object_get(doctor->report, "checks"),
				      json_pack("{ss ss so so?}", "check", check, "status",
						verdict_names[verdict], "detail",
						json_text(detail.text), "fix",
						fix ? json_text(advice.text) : NULL));
		return;
	}
	printf("%-5s  %-11s  %s\n", verdict_names[verdict], check, detail.text);
	if (fix)
		printf("%20sfix: %s\n", "", advice.text);
	fflush(stdout); /* the next check may be the one that hangs */
}

void doctor_report_path(struct doctor *doctor, const char *key, const char *name)
{
	if (doctor->report)
		json_object_set_new(doctor->report, key, json_string(name));
}

int command_doctor(int argc, char **argv)
{
	struct doctor doctor = { .root = bind_system_root() };
	const char *path = getenv("TMPDIR");
	bool json;
	int status = command_parse_json(argc, argv, &json);

	if (status >= 0)
		return status;
	if (argc - optind > 1)
		return command_fail(EXIT_USAGE, "doctor: name one path at most");
	if (optind < argc)
		path = argv[optind];
	else if (!path || !*path)
		path = "/var/tmp";
	if (json)
		doctor.report = json_pack("{sb sn sn s[]}", "ok", 0, "path", "gpu_path", "checks");

	doctor_check_host(&doctor);
	doctor_check_devices(&doctor);
	doctor_check_read(&doctor, path);

	if (doctor.report) {
		json_object_set_new(doctor.report, "ok",
				    json_boolean(!doctor.counts[VERDICT_FAIL]));
		json_print(doctor.report, true);
		json_decref(doctor.report);
	} else {
		printf("\n%s; %u of the checks found a limit.\n",
		       doctor.counts[VERDICT_FAIL] ? "The read failed" : "Reads work",
		       doctor.counts[VERDICT_LIMIT]);
	}
	return doctor.counts[VERDICT_FAIL] ? EXIT_FAILURE : 0;
}
