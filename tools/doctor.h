/* The checks of `gpunvme doctor`, and how they report. */
#ifndef TOOLS_DOCTOR_H
#define TOOLS_DOCTOR_H

#include <jansson.h>

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE,  /* could not be checked here */
	VERDICT_LIMIT, /* costs a path or speed, and programs still work */
	VERDICT_FAIL,  /* reads do not work */
};

struct doctor {
	const char *root; /* see driver/nvme/pci.h */
	json_t *report;   /* NULL when findings are printed as they come */
	unsigned counts[VERDICT_FAIL + 1];
};

/* `check` names the finding for scripts. `fix` is NULL with VERDICT_OK. */
__attribute__((format(printf, 5, 6))) void doctor_report(struct doctor *doctor, const char *check,
							 enum verdict verdict, const char *fix,
							 const char *format, ...);

/* Records, under `key`, which path the library took. */
void doctor_report_path(struct doctor *doctor, const char *key, const char *name);

void doctor_check_host(struct doctor *doctor);
void doctor_check_devices(struct doctor *doctor);

/* `path` is a file to read, or a folder to make one in. */
void doctor_check_read(struct doctor *doctor, const char *path);

#endif
