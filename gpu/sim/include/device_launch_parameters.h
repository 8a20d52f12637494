/* Hides an installed toolkit's header, which would clash with the simulator's. */
#include "cuda_runtime.h"
