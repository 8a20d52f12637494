/* Reports, as JSON or for people. */
#ifndef TOOLS_JSON_H
#define TOOLS_JSON_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* A string of any bytes. JSON is UTF-8, so in text that is not, bytes above 127 become \xNN. */
json_t *json_text(const char *text);

void json_set_count(json_t *object, const char *key, uint64_t count);

/* Prints JSON; or a line for each field of an object that has only strings, integers and flags. */
void json_print(json_t *report, bool as_json);

#endif
