/* no_uring COMMAND...: runs a command with io_uring forbidden. */
#include "tests/unit/no_uring.h"

#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc > 1 && no_uring())
		execvp(argv[1], argv + 1);
	perror("no_uring");
	return 1;
}
