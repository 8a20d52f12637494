/* Turns a fuzzer's input into a volume: one of the version 1 images with changes to its metadata,
 * and with the CRCs above each change made right again. */
#ifndef TESTS_FUZZ_IMAGE_H
#define TESTS_FUZZ_IMAGE_H

#include "tests/crash/rig.h"

/* The same input gives the same volume. It reads tests/data/v1 at the first call. */
struct rig *image_from_input(const uint8_t *input, size_t len_bytes);

#endif
