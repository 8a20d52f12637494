/* Prints reports. */
#include "tools/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/diag.h"

json_t *json_text(const char *text)
{
	json_t *string = json_string(text);
	char *escaped = string ? NULL : calloc(strlen(text) + 1, 4);

	if (!escaped)
		return string;
	for (char *at = escaped; *text; text++)
		at += sprintf(at, *text & 0x80 ? "\\x%02x" : "%c", (unsigned char)*text);
	string = json_string(escaped);
	free(escaped);
	return string;
}

void json_set_count(json_t *object, const char *key, uint64_t count)
{
	json_object_set_new(object, key,
			    json_integer(count > INT64_MAX ? INT64_MAX : (json_int_t)count));
}

void json_print(json_t *report, bool as_json)
{
	const char *key;
	json_t *value;
	struct diag line;

	if (as_json) {
		json_dumpf(report, stdout, JSON_INDENT(2));
		putchar('\n');
		return;
	}
	json_object_foreach(report, key, value)
	{
		if (json_is_string(value))
			printf("%-16s %s\n", key,
			       diag_escape(line.text, sizeof(line.text), json_string_value(value)));
		else if (json_is_boolean(value))
			printf("%-16s %s\n", key, json_is_true(value) ? "yes" : "no");
		else
			printf("%-16s %" JSON_INTEGER_FORMAT "\n", key, json_integer_value(value));
	}
}
