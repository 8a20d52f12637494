/* Preloaded, it tells the library that pages have 64 KiB, as on Grace. */
#include <unistd.h>

__attribute__((visibility("default"))) int getpagesize(void)
{
	return 65536;
}
