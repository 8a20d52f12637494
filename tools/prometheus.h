/* A mounted volume's counters, space and health, in Prometheus's text format. */
#ifndef TOOLS_PROMETHEUS_H
#define TOOLS_PROMETHEUS_H

/* `fd` is open on `path`. Returns the exit status, and prints no metric if it fails. */
int prometheus_print(const char *path, int fd);

#endif
